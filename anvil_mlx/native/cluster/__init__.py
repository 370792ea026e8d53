"""One model across several machines, on MLX's distributed engine.

The scheduler stays in the user's process, above a `runner.ClusterRunner`. That sends each step to
rank 0, which shares it with the other ranks, and all of them run it on their own part of the model.
"""

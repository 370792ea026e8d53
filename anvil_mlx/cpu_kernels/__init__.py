"""Kernels for the CPU, in numba. `cpu_compiler` puts them together into a model.

`vector` is the language that they are written in, and `pool` runs them on several threads.
"""

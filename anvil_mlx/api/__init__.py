"""The Python API: `load`, `generate` and `fit`. Its public names are in `anvil_mlx` itself."""

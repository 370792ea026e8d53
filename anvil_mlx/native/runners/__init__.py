"""Forward passes over a batch: on MLX, or on the CPU kernels."""

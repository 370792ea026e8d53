"""What the Metal and CPU kernels share: their interface, and the reference in plain MLX ops."""

"""All that reaches into mlx-lm's models: loading, tracing and hooking them."""

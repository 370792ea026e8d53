"""The compressed KV cache: pages, the exact head and tail, trimming. The same on every device."""

"""The KV cache: compressed pages between exact first and last tokens, on every device."""

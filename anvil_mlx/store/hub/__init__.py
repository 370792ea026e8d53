"""The Hugging Face hub, and its cache on disk. `repos` is the way in.

`cache`, `repo_names` and `gguf_choice` are imported at start-up. The other modules import
huggingface_hub or pydantic, which are slow, so callers import them only when they need them.
"""

"""From a model's files to a `LoadedModel`. `loader` is the way in."""

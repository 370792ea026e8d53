"""The device that a model runs on. `choose_backend` is the way in."""

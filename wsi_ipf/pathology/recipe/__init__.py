"""Settings for training, their presets and their file."""

"""The user's table of slides, and the images that it names."""

"""Recognising an image or a feature file after it was rotated, cropped, rescanned, recoloured or computed again."""

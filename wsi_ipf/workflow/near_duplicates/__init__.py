"""Recognising an image or a feature file after it was rotated, cropped, rescanned, recoloured or computed again.

`fingerprints` keeps a tiny grey image of each patch or slide, and `keypoints` describes its distinctive points.
`search` finds the few pairs whose keypoints or shapes are alike, registers each pair, and decides whether it is a copy.
`sketches` does the same job for feature files, which have no pixels.
"""

"""Recognising an image after it was turned, cut, rescanned or recoloured.

`fingerprints` keeps a tiny grey picture of each image, and of the `pieces` of a slide. `landmarks` describes its spots
and `shapes` its outline, `search` finds the few pairs in which those are alike, and `agreement` lays those over each
other and decides.
"""

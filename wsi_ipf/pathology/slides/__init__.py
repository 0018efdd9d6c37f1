"""Slide readers, annotation readers, tissue detection and the tiler."""

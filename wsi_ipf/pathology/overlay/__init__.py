"""Probability maps over slides: figures, files for QuPath, and the viewer."""

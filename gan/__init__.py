"""Generative networks for patches, which take and return tensors and state dicts, and write no files."""

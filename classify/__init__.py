"""Classifiers, their training and their metrics, which take and return tensors and state dicts, and write no files."""

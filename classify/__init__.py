"""Classifiers, their fitting and their metrics: tensors in, tensors and state dicts out."""

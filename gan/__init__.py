"""Generative networks for patches: tensors in, tensors and state dicts out."""

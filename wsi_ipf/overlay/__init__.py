"""Probability maps over slides."""

"""Generators, synthetic stores and their audit."""

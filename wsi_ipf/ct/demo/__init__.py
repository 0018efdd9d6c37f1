"""Drawn chest phantoms."""

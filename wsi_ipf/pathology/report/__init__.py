"""Measures of scores, and the page that shows them."""

"""Metrics, tables and HTML reports of a model's scores."""

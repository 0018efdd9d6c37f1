"""Artifacts, their lineage, and the tasks that make them, whatever the kind of image."""

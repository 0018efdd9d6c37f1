"""Artifacts, lineage, tasks and folds, whatever the kind of image."""

"""Errors, files, digests, tables, settings, progress and threads."""

"""The readers of CT scans in every supported format, and the `Scan` that they return."""

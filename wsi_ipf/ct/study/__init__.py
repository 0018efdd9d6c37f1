"""What the four methods share: tasks, cross-validation, scoring and reports."""

"""The audit of synthetic patches: whether they look like tissue, and whether they copy a patient."""

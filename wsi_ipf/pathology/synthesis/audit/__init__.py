"""Whether synthetic patches look like tissue, and whether they copy a patient."""

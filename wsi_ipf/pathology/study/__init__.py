"""The cross-validated slide study."""

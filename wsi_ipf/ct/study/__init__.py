"""Running any CT method: cross-validation, evaluation and prediction."""

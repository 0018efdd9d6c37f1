"""Using a trained model on new input."""

"""Features, classifiers and their scores."""

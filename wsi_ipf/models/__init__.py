"""Training and using generators and classifiers, as tasks."""

"""Feature extraction: a file of patch features for each slide, for other programs and for `study --features`."""

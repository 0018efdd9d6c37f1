"""The `features` command: a file of features for each slide, for other programs and for `study --features`."""

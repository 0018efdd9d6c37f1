"""A study of drawn slides, for trying the program out."""

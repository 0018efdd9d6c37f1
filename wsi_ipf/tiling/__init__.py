"""From what the user names to a patch store, and out again."""

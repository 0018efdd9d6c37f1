"""Finding nodules, and telling ground glass from the rest."""

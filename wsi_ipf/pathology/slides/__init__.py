"""Reading slides and cutting them into patches."""

"""One step's evidence."""

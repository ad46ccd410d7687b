"""Records each run's settings and source files, so that two runs can be compared."""

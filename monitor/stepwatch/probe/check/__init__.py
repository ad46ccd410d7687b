"""`stepwatch check`: one pass of the script's own loop over its data, with no update."""

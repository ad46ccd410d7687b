"""The side of `stepwatch replay` that runs inside the user's script."""

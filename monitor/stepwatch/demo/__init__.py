"""The script behind `stepwatch demo`, and its data."""

"""What every other part of the probe needs of Python and torch."""

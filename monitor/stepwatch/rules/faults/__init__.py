"""Faults that the probe's diagnosis finds."""

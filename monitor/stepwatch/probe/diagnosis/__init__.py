"""Finds the op, the line and the sample behind a fault, in the failing process and without disturbing it."""

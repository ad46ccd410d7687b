"""Decides which samples are to blame for a fault, and which only seem to be."""

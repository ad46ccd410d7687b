"""Finds what the user calls a sample: its file, its record, its text, its class or its original index."""

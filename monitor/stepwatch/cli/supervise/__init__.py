"""Starts the user's program as a child, and records how it ends."""

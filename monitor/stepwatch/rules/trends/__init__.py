"""Warnings that the daemon works out from the stream of steps."""

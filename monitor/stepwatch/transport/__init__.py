"""Finds and starts the daemon, and carries records to and from it."""

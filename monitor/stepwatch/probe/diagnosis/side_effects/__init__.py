"""Keeps the user's code from having any effect when it is run again."""

"""Turns steps and findings into records, and hands them on."""

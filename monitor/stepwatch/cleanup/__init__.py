"""Keeps the data directory within its limits, and touches only what stepwatch has made."""

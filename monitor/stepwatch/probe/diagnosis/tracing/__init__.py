"""Runs a step's recorded calls again, and follows them op by op."""

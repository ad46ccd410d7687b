"""Mistakes in the training loop that raise no error."""

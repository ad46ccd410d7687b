"""Loads a batch's samples again, and finds which elements of the batch came from which."""

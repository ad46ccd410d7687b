"""What is kept of a step so that it can be run again: batches, models and the tape."""

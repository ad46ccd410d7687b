"""What notices a death or a stall from outside the training process. Nothing here imports torch."""

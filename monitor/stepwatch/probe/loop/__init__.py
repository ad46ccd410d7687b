"""The shape of the training loop: steps, phases, epochs and batches. Nothing here imports torch."""

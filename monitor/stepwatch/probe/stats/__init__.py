"""Statistics of tensors, labels and memory, and their way from the device to the host."""

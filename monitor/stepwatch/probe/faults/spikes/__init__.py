"""Finite leaps in the loss, the gradient norm or the buffers."""

"""What the probe does at each moment of the training loop.

Every handler runs the user's call exactly once, outside any fence, and passes on its result or its exception.
"""

"""NaN and Inf in a step's results, and in what its update writes."""

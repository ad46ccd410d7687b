"""Text for people: explanations, numbers, and the removal of secrets."""

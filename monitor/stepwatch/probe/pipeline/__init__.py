"""Gathers facts about the data's way into the model, with bounded work at the start of each pass."""

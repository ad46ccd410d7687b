"""The patches to torch. Each runs the user's call exactly once, outside any fence."""

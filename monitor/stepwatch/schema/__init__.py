"""What is stored, and what crosses a process boundary."""

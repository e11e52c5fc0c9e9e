"""A run: its state, and the loop that takes it to its end."""

"""What `compile` writes and the runtime opens. A board imports this, so it needs only NumPy."""

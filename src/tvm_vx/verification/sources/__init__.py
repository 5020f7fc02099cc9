"""Running the unmodified model in its own runtime."""

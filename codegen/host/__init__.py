"""A model's CPU part, and the order of all its parts, as plain C that needs no runtime."""

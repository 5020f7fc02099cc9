"""Passes that bring a graph of real numbers into its usual form. They keep its result."""

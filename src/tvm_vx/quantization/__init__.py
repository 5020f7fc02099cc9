"""Choosing number formats by running a model on sample data."""

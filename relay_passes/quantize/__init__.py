"""Passes that prepare a graph for number formats, give it those, and fit them to the NPU."""

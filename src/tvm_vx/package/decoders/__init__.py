"""The host's steps from a model's outputs to labelled objects. Each has a C file of the same name in the C runtime."""

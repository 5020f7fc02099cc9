"""Passes for a TFLite file, which holds only what builtin operators and a delegate can do."""

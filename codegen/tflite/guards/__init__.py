"""Rewriting a graph of builtins so that it avoids the faults of its delegate, one delegate to a file."""

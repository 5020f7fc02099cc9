"""Splitting a graph into NPU regions and what stays on the CPU."""

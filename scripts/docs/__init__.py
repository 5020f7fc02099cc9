"""What writes parts of the manual and its example."""

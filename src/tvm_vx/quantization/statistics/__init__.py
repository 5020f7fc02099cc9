"""What samples and the graph say about the range of each tensor."""

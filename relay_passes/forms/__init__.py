"""Passes that give each layer of a quantized graph the form in which the chip runs it best."""

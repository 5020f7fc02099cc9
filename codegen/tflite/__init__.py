"""A quantized graph as a TFLite file of builtin operators, within what a delegate gets right."""

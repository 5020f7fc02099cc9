"""A model as a TFLite file of builtin operators, with an NBG beside it where those would be slow."""

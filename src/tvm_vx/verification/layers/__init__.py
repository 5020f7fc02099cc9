"""Finding the layer at which a result goes wrong."""

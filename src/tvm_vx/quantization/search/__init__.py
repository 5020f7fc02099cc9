"""Finding the cheapest plan that is accurate enough."""

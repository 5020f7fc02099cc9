"""How accurate a graph is under a plan, or under one change."""

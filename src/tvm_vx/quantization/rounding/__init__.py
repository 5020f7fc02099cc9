"""From a layer's real weights to the codes that a plan gives them."""

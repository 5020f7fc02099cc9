"""The user's own labels, and the score of the source and of the package against them."""

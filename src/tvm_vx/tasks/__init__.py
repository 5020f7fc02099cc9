"""What models are for, each with the score by which its users judge it."""

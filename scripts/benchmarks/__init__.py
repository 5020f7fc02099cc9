"""Speed, memory and accuracy, for the figures in the manual."""

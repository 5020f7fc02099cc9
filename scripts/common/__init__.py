"""What scripts and tests share."""

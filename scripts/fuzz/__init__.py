"""Looking for wrong results and crashes with generated models and files."""

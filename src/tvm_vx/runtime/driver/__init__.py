"""The vendor's driver: finding it, holding it in a child process, and running graphs on it."""

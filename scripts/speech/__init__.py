"""Taking the speech and language examples the whole way, and holding them against their sources."""

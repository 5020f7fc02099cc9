"""Detection: reading boxes out of a head, and scoring them."""

"""The one measure of accuracy, which the precision search, the report of `compile` and `verify` share."""

"""Checks of exports against each chip's driver and boards' own libraries."""

"""`verify`: comparing a package with its source model."""

"""Running packages. Nothing here imports the compiler, so a board does not need it."""

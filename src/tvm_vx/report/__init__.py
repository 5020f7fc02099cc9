"""What the tools tell the user about a package: its layers, its cycles and its accuracy."""

"""A package as a CMake project."""

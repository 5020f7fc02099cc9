"""What a compiled model is written as: a package, a C++ project, an NBG file, and code dumps."""

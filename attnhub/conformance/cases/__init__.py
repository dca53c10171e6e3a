"""The cases, and the inputs that they stand for."""

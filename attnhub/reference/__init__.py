"""The float64 oracle: short, plain, and used by no fast path."""

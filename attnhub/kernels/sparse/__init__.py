"""The kernels of `sparse`, where each query has its own list of keys."""

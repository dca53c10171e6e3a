"""The kernels of the cache operations, and their launcher."""

"""The cache operations: `write_kv`, `rope_write`, `rope_padded` and `merge`."""

"""`sparse`: attention over the keys that each query lists."""

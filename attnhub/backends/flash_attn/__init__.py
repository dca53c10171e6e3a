"""FlashAttention 2, 3 and 4. Their modules overlap, so each is recognised by its distribution's metadata."""

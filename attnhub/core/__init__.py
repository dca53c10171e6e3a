"""What a call is: its spec, batch and tensors, the hardware, and what a backend may declare."""

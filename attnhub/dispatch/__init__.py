"""Which backend runs a call, and why."""

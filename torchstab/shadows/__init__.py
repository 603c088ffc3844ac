"""Running copies of a model in lockstep with it, and storing their state."""

"""The modules that a step touches: their wrappers, and their state."""

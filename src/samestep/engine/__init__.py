"""The exact gradient of a step, from any cut of it."""

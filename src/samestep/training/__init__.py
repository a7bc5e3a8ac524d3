"""The loop over steps, with all that surrounds it."""

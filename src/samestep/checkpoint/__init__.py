"""Checkpoints that any layout can open, and that run no code as they load."""

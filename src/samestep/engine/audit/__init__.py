"""Checks the user's side of the promise."""

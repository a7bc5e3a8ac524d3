"""Runs a function on several local processes."""

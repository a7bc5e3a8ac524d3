"""Processes: joining them, and keeping them in step."""

"""Settles, in a run's first steps, what only running can tell of the layout."""

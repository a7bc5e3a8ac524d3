"""Keys, seeds and the global generators."""

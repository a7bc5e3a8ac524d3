"""Learns, by trial passes, how each draw of a loss is tied to samples."""

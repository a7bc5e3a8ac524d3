"""Noise keyed by sample: what a draw gives never depends on the sample's micro-batch."""

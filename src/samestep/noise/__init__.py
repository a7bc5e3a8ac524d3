"""Noise keyed by sample: what a draw gives never depends on the sample's micro-batch."""

from samestep.versions import require_torch_names

require_torch_names()

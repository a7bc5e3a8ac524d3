"""The exact gradient of a step, from any cut of it."""

from samestep.versions import require_torch_names

require_torch_names()

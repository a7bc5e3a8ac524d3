"""The modules that a step touches: their wrappers, and their state."""

from samestep.versions import require_torch_names

require_torch_names()

"""Runs first in every interpreter that a test starts."""

import gc

# At the default of 700, collections take a fifth of the time to import torch.
gc.set_threshold(50_000)

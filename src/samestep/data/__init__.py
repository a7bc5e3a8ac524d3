"""From a plan to micro-batches on the device. The plan and the cut need no torch."""

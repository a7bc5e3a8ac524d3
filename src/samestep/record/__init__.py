"""What a run writes down about itself, for `samestep compare`. Start at `recorder.py`."""

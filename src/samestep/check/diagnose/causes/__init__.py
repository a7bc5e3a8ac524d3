"""One file for each cause: how it is recognised, the line to change, and the fix."""

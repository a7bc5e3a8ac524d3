"""`samestep compare`: whether two run directories hold one experiment. It needs no torch."""

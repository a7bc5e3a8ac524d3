"""Where a trial runs: a scratch view of the files, and a network with nobody else on it."""

"""What a loss returns, and how it is added up over a step."""

"""What the adapters for Lightning and for transformers' Trainer share."""

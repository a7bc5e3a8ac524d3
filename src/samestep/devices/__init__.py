"""Any accelerator, through `torch.accelerator` and the device's own module."""

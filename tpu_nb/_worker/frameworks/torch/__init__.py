"""PyTorch with one executor for each device: TorchTPU on chips, and Gloo on CPUs."""

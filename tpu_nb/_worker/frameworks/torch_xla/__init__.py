"""PyTorch/XLA in SPMD mode, with one executor for each host. It builds on the folder `torch`."""

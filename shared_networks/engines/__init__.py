"""A network made fast on a device, and checked against plain PyTorch."""

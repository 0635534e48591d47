"""What a PyTorch user calls: `export`, `verify` and the `torch.compile` backend."""

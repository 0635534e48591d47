"""The parts of the `torch.compile` backend, whose entry point is `pytorch/compile.py`."""

"""What a Python program calls to run a file: `load`, `Model` and `generate`."""

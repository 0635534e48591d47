"""Finds out whether a device computes correctly, with neither torch nor a model file."""

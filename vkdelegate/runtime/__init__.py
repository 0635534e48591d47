"""Replays executables on a device, with the weights, state and memory that they name."""

"""Finds the fastest tuning for a device, by timing candidates on it."""

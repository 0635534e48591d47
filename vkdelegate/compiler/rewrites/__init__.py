"""Patterns of several nodes that run faster as one."""

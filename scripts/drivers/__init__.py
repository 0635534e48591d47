"""Compiles real-sized work with the vendors' own shader compilers, without their hardware."""

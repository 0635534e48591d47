"""Shader sources, their compiled SPIR-V, and the code that reads and links it."""

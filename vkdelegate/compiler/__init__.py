"""Compiles a plain graph, for one target and one set of input shapes, to an executable."""

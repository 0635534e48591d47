"""Turns the parts of a program that the partitioner chose into blobs and weights."""

"""Exports the models of transformers."""

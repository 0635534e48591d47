"""Exports the encoder-decoder models of transformers."""

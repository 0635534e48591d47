"""From text to a model's tokens and back, by what its file carries. Needs no torch."""

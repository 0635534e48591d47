"""From the id or folder of a transformers model to a file, and from a file to such a model."""

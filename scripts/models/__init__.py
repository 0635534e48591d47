"""Whole models, which must export unmodified as one delegate and match eager PyTorch."""

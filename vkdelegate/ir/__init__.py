"""Tensors, element-wise expressions and kernel steps: what operators are lowered to."""

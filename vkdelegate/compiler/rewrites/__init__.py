"""Patterns of several nodes that run faster as one. `matching.py` says how to write a rule."""

from vkdelegate.compiler.rewrites.attention import fuse_attention
from vkdelegate.compiler.rewrites.counts import count_first
from vkdelegate.compiler.rewrites.gates import pair_gates
from vkdelegate.compiler.rewrites.linears import merge_linears
from vkdelegate.compiler.rewrites.norms import fuse_rms_norm
from vkdelegate.compiler.rewrites.operands import fuse_operands

__all__ = [
    "count_first",
    "fuse_attention",
    "fuse_operands",
    "fuse_rms_norm",
    "merge_linears",
    "pair_gates",
]

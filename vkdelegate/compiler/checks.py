"""What stands between a file's graph and the driver.

Operators are written for calls that PyTorch would accept, and a crafted file can hold any. Whatever
they raise becomes an `Error` here, and whatever they produce is checked before the GPU sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.errors import Error, OutOfMemoryError, UnsupportedError, internal_error
from vkdelegate.format.target import Features
from vkdelegate.ir.tensor import Storage


def as_error(cause: Exception, where: str) -> Error:
    """What to raise for an exception that came up while planning `where`."""
    if isinstance(cause, UnsupportedError):
        return UnsupportedError(f"Cannot run {where} on these inputs: {cause}.")
    if isinstance(cause, MemoryError):
        return OutOfMemoryError(f"The host ran out of memory while planning {where}.")
    if isinstance(cause, Error):
        return type(cause)(*cause.args)
    return internal_error(cause, f"planning {where}")


def check_dispatch(node: DispatchNode, features: Features) -> None:
    """Refuses a launch that reaches outside its tensors, or beyond the device's limits."""
    step = node.step
    fits = all(
        _inside(each.storage, each.offset, each.strides, each.offset + each.reach)
        for each in (*step.inputs.values(), *step.outputs.values())
        if each.numel
    )
    for chain in step.chains:
        for view in chain.code.accesses if prod(chain.shape) else ():
            fits &= _inside(
                chain.storages[view.slot], view.offset, view.strides, view.last(chain.shape)
            )
    for storage, start, end, _ in node.bindings:
        fits &= 0 <= start < end <= storage.byte_size
    if not fits:
        raise as_error(IndexError("it reaches outside a tensor"), _name(node))
    if (
        node.grid[1] > features.max_groups
        or len(node.bindings) > features.max_buffers
        or step.constants["GROUP_SIZE"] > features.max_invocations
        or any(end - start > features.max_binding_bytes for _, start, end, _ in node.bindings)
    ):
        raise as_error(UnsupportedError("one launch exceeds the device's limits"), _name(node))


def _inside(storage: Storage, first: int, strides: Sequence[int], last: int) -> bool:
    return 0 <= first <= last < storage.count and min(strides, default=0) >= 0


def _name(node: DispatchNode) -> str:
    return f"{node.kernel} in {node.step.layer}" if node.step.layer else node.kernel

"""What stands between a file's graph and the driver.

Operators are written for calls that PyTorch would accept, and a damaged file can hold any. Whatever
they raise becomes an `Error` here, and whatever they produce is checked before the GPU sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.errors import Error, FormatError, OutOfMemoryError, UnsupportedError
from vkdelegate.format.blob_checks import MAX_ELEMENTS
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.features import Features
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Storage, Tensor

MAX_STEPS = 2_000_000
MAX_STEPS_PER_OPERATOR = 100_000


class BoundedBuilder(Builder):
    """Stops a lowering that absurd sizes would keep busy for good."""

    first_step = 0  # of the node being lowered

    def empty(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None
    ) -> Tensor:
        check_shape(shape)
        return super().empty(shape, dtype, order)

    def add(self, step: Step) -> None:
        if len(self.steps) >= min(self.first_step + MAX_STEPS_PER_OPERATOR, MAX_STEPS):
            raise UnsupportedError(
                f"the limit is {MAX_STEPS_PER_OPERATOR:,} launches for an operator, "
                f"and {MAX_STEPS:,} for a graph"
            )
        super().add(step)


def check_shape(shape: Sequence[int]) -> None:
    count = 1
    for size in shape:
        if not isinstance(size, int) or size < 0:
            raise UnsupportedError(f"{tuple(shape)} is not a shape")
        count *= size or 1
    if count > MAX_ELEMENTS:
        raise UnsupportedError(f"shape {tuple(shape)} has more than {MAX_ELEMENTS:,} elements")


def as_error(cause: Exception, where: str) -> Error:
    """What to raise for an exception that came up while planning `where`."""
    if isinstance(cause, UnsupportedError):
        return UnsupportedError(f"Cannot run {where} on these inputs: {cause}.")
    if isinstance(cause, MemoryError):
        return OutOfMemoryError(f"The host ran out of memory while planning {where}.")
    if isinstance(cause, Error):
        return type(cause)(*cause.args)
    return FormatError(
        f"Cannot make sense of {where} ({type(cause).__name__}: {cause}). The file is probably "
        "damaged, so export it again; if that does not help, this is a bug in vkdelegate."
    )


def check_dispatch(node: DispatchNode, features: Features) -> None:
    """Refuses a launch that reaches outside its tensors, or beyond the device's limits."""
    step = node.step
    fits = all(
        _inside(each.storage, each.offset, each.strides, each.offset + each.reach)
        for each in (*step.inputs.values(), *step.outputs.values())
        if each.numel
    )
    for chain in step.chains:
        for view in chain.form.accesses if prod(chain.shape) else ():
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

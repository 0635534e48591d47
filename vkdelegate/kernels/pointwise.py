"""Element-wise launches. Their shader is chosen after fusion, from how they access memory."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from vkdelegate.format.target import Features, Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import Chain
from vkdelegate.ir.chain_code import GIVEN, SAME, ChainCode, Instruction, shared_code
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import VECTOR_BYTES, Tensor, ceil_div
from vkdelegate.kernels.launch import group_size


def choose_shader(step: Step, target: Target) -> Step:
    chain, features = step.sink, target.features
    assert chain is not None
    dim = _dimension_to_tile(chain.code, target.tuning.least_transposed_side)
    if dim is not None:
        return _transpose(step, chain, dim, features)
    count, size = prod(chain.shape), group_size(features)
    groups = ceil_div(count, size * chain.code.width)
    return replace(step, groups=groups, constants={"GROUP_SIZE": size}, push=pushed(count=count))


def _dimension_to_tile(code: ChainCode, least_side: int) -> int | None:
    """The dimension along which the loads are contiguous, if the store is along another."""
    store = code.instructions[-1]
    if len(code.shape) < 2 or not store.is_float or len(store.arguments) > 1:
        return None
    moving = [view.strides for view in code.loads if view.strides[-1] and any(view.strides[:-1])]
    dims = {strides.index(1) if 1 in strides else len(strides) - 1 for strides in moving}
    if len(dims) != 1 or (dim := dims.pop()) == len(code.shape) - 1:
        return None
    return dim if min(code.shape[dim], code.shape[-1]) >= least_side else None


def _transpose(step: Step, chain: Chain, dim: int, features: Features) -> Step:
    last = len(chain.shape) - 1
    batch = [other for other in range(last) if other != dim]
    *work, store = chain.code.instructions
    reading = (*work, Instruction(SAME, True, store.arguments))
    writing = Instruction(GIVEN, True), store._replace(arguments=(1,))
    source = Chain(shared_code(chain.shape, 0, reading), chain.storages)
    sink = Chain(shared_code(chain.shape, 0, writing), chain.storages)
    height, width = chain.shape[last], chain.shape[dim]
    batches = prod(chain.shape) // (height * width)
    tile = 64 if min(height, width) >= 256 and features.max_shared_bytes >= 32 * 1024 else 32
    return replace(
        step,
        shader="transpose",
        groups=batches * ceil_div(height, tile) * ceil_div(width, tile),
        constants={"GROUP_SIZE": group_size(features), "TILE": tile},
        push=pushed(batches=batches, height=height, width=width),
        source=source.permuted([*batch, last, dim], last).coalesced(),
        sink=sink.permuted([*batch, dim, last], last).coalesced(),
    )


def copy_words(builder: Builder, source: Tensor, target: Tensor) -> None:
    """Copies one whole dense storage to another of its type, padding and all."""
    per_piece = builder.features.max_binding_bytes // 1024 * 1024 * 8 // source.dtype.bits
    size = group_size(builder.features)
    for start in range(0, source.numel, per_piece):
        length = min(per_piece, source.numel - start)
        x, y = (tensor.restride([length], [1], start) for tensor in (source, target))
        quads = ceil_div(source.dtype.byte_size(length), VECTOR_BYTES)
        constants = {"GROUP_SIZE": size}
        builder.add(
            Step(
                "copy_words",
                ceil_div(quads, size),
                constants,
                pushed(quads=quads),
                {"x": x},
                {"y": y},
            )
        )

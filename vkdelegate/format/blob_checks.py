"""The limits of a stored graph, and the rules that make one well formed."""

from __future__ import annotations

import math

from vkdelegate.errors import FormatError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Extent, Graph, Role, Value

MAX_RANK = 8
MAX_NESTING = 4
MAX_NODES = 1_000_000
MAX_VALUES = 4_000_000
MAX_SYMBOLS = 65_536
MAX_SIZE = 2**31 - 1  # of one dimension; also the upper bound of a size that was given none
MAX_ELEMENTS = 2**40  # of a constant, or of state

WHAT = "The model's Vulkan graph"

_PACKED = (DType.INT4, DType.FLOAT4_E2M1)
_HELD = (Role.CONSTANT, Role.STATE)


def damaged(cause: str, what: str = WHAT) -> FormatError:
    return FormatError(f"{what} is damaged: {cause}. Copy or export the model again.")


def check_counts(nodes: int, values: int, symbols: int) -> None:
    for what, count, limit in (
        ("nodes", nodes, MAX_NODES),
        ("values", values, MAX_VALUES),
        ("symbols", symbols, MAX_SYMBOLS),
    ):
        if count > limit:
            raise FormatError(f"{WHAT} has {count:,} {what}; the limit is {limit:,}. Split it up.")


def check_graph(graph: Graph) -> None:
    """Raises `FormatError` unless every index is in range and every value is defined before use."""
    check_counts(len(graph.nodes), len(graph.values), len(graph.symbols))
    for symbol in graph.symbols:
        if not 0 <= symbol.lower <= symbol.upper <= MAX_SIZE:
            raise damaged(f"size {symbol.name!r} has the bounds {symbol.lower} to {symbol.upper}")
    for value in graph.values:
        _check_shape(value, len(graph.symbols))
        _check_storage(value)
    _check_order(graph)
    _check_state(graph)


def _check_shape(value: Value, symbol_count: int) -> None:
    if len(value.shape) > (0 if value.role is Role.SCALAR else MAX_RANK):
        raise damaged(f"{value.name!r} has rank {len(value.shape)}")
    for size in value.shape:
        if isinstance(size, Extent):
            valid = (
                value.role is Role.TENSOR
                and 0 <= size.symbol < symbol_count
                and 0 < size.scale <= MAX_SIZE
                and abs(size.offset) <= MAX_SIZE
            )
        else:
            valid = 0 <= size <= MAX_SIZE
        if not valid:
            raise damaged(f"{value.name!r} has the size {size}")
    if math.prod(size or 1 for size in value.shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise damaged(f"{value.name!r} has more than {MAX_ELEMENTS:,} elements")


def _check_storage(value: Value) -> None:
    if value.dtype in _PACKED:
        raise damaged(f"{value.name!r} has the type {value.dtype}, which is only a storage type")
    if value.role not in _HELD and (value.data_key or value.stored is not None):
        raise damaged(f"{value.name!r} has stored data, but is neither a constant nor state")
    if value.role is Role.CONSTANT and not value.data_key:
        raise damaged(f"the constant {value.name!r} has no data")
    stored = value.stored
    if stored is not None and (
        stored.bits > value.dtype.bits
        or stored.is_float != value.dtype.is_float
        or (stored.is_composite or value.dtype.is_composite)
        or (stored in _PACKED and value.role is Role.STATE)
    ):
        raise damaged(f"{value.name!r} is {value.dtype} and cannot be stored as {stored}")


def _check_order(graph: Graph) -> None:
    defined = {index for index, value in enumerate(graph.values) if value.role in _HELD}

    def define(index: int) -> None:
        if not 0 <= index < len(graph.values):
            raise damaged(f"it defines value {index}, but has {len(graph.values)}")
        if index in defined:
            raise damaged(f"it defines value {index} twice")
        defined.add(index)

    def use(index: int) -> None:
        if index not in defined:
            raise damaged(f"it uses value {index} before defining it")

    for index in graph.inputs:
        define(index)
    for node in graph.nodes:
        for index in node.inputs():
            use(index)
        for index in node.outputs:
            define(index)
    for index in (*graph.outputs, *(index for update in graph.updates for index in update)):
        use(index)


def _check_state(graph: Graph) -> None:
    names = [value.name for value in graph.values if value.role is Role.STATE]
    if len(set(names)) != len(names):
        raise damaged("two pieces of state have the same name")
    if len(dict(graph.updates)) != len(graph.updates):
        raise damaged("it updates the same state twice")
    for state_index, value_index in graph.updates:
        state, value = graph.values[state_index], graph.values[value_index]
        if state.role is not Role.STATE:
            raise damaged(f"it updates {state.name!r}, which is not state")
        if value.role is Role.SCALAR or value.dtype is not state.dtype:
            raise damaged(f"it updates {state.name!r} with a value of another type")

"""Maps a method's inputs and outputs to its delegate's, for a runtime without ExecuTorch."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from vkdelegate.backend import calls, constants
from vkdelegate.backend.partition import Partition
from vkdelegate.backend.symbols import SYMBOLIC, SymbolTable, type_of
from vkdelegate.format.graph import Extent, size_bounds
from vkdelegate.format.native import Method, Parameter
from vkdelegate.format.native_tapes import NUMBER_TYPES


class _Obstacle(Exception):
    """Why only ExecuTorch's runtime can run the method."""


def describe_method(name: str, partitions: list[Partition], delegate: int) -> Method:
    if partitions[0].facts.uses_cpu or len(partitions) > 1:  # export warns of this anyway
        return Method(name, delegate=delegate, obstacle="some of its operators stay on the CPU")
    try:
        return Method(name, *_parameters(partitions[0]), delegate)
    except _Obstacle as obstacle:
        warnings.warn(
            f"vkdelegate-run and the C library cannot run {name!r}: {obstacle}. Without Python it "
            "needs ExecuTorch's runtime, with libvkdelegate_executorch.",
            stacklevel=2,
        )
        return Method(name, delegate=delegate, obstacle=str(obstacle))


def _parameters(partition: Partition) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
    facts, symbols = partition.facts, SymbolTable(partition.facts.sizes.bounds)
    examples, interface = facts.sizes.examples, facts.interface
    ports = {facts.name_in_method(node): at for at, node in enumerate(partition.inputs)}
    results = {facts.name_in_method(node): at for at, node in enumerate(partition.outputs)}
    outside = (facts.cpu_buffers & facts.changed_buffers) - {constants.TOKEN_BUFFER}
    if interface is None:
        raise _Obstacle("it was lowered without VulkanPartitioner")
    if held := sorted(outside | (ports.keys() - examples.keys())):
        raise _Obstacle(f"ExecuTorch holds {held[0]!r} for it")
    if unread := {name for each in facts.sizes.conditions for name in each.inputs} - ports.keys():
        raise _Obstacle(f"a condition on its sizes names {min(unread)!r}, which it never reads")
    if not set(interface.changes.values()) <= results.keys():
        raise _Obstacle("ExecuTorch changes one of its inputs")

    inputs = [
        _parameter(name, value, symbols)._replace(
            port=ports.get(name, -1),
            source=results.get(interface.changes.get(name, ""), -1),
            ties=_ties(value, symbols),
        )
        for name, value in examples.items()
        if name in ports or isinstance(value, (torch.Tensor, *SYMBOLIC))
    ]
    positions = {each.name: at for at, each in enumerate(inputs)}
    outputs = []
    for name, node, value in interface.results:
        if node in results:
            outputs.append(_parameter(name, value, symbols)._replace(port=results[node]))
        elif node in positions:
            outputs.append(_parameter(name, value, symbols)._replace(source=positions[node]))
        else:
            raise _Obstacle(f"its result {name!r} is a constant that ExecuTorch holds")
    return tuple(inputs), tuple(outputs)


def _ties(value: Any, symbols: SymbolTable) -> tuple[tuple[int, int, int], ...]:
    sizes = enumerate(symbols.shape(value) if isinstance(value, torch.Tensor) else ())
    return tuple((axis, n.symbol, n.scale) for axis, n in sizes if isinstance(n, Extent))


def _parameter(name: str, value: Any, symbols: SymbolTable) -> Parameter:
    if not isinstance(value, torch.Tensor):
        return Parameter(name, NUMBER_TYPES[type_of(value)], is_number=True)
    if value.dtype not in calls.DTYPES:
        raise _Obstacle(f"{name!r} is a tensor of {value.dtype}")
    bounds = [size_bounds(symbols.symbols, size) for size in symbols.shape(value)]
    least, most = (tuple(pair[end] for pair in bounds) for end in (0, 1))
    return Parameter(name, calls.DTYPES[value.dtype], least=least, most=most)

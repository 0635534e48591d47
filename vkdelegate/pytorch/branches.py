"""The questions that a model asks of its sizes, such as `if x.shape[0] == 1`.

torch traces as if no size were below 2, and records no guard for a question that this answers. Most
such branches are shortcuts that change no result, and refusing them would refuse batch 1 and
decoding. So the model and its trace are tried at size 1, and it is refused only if they differ.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from vkdelegate.backend import calls, constants
from vkdelegate.backend.guards import Guard, user_inputs
from vkdelegate.backend.squeezing import squeezed_sizes
from vkdelegate.backend.symbols import SymbolTable, example, read_bounds, shape_environment
from vkdelegate.format.blob_checks import MAX_SIZE
from vkdelegate.format.graph import Symbol


def settle(
    model: torch.nn.Module, inputs: Any, program: ExportedProgram, branches: list[Guard]
) -> list[Guard]:
    """The branches, less those for sizes below 2 that turn out not to matter."""
    environment, examples = shape_environment(program), _example_sizes(program)
    if environment is None:  # no input is dynamic, so the model asked about data
        return []
    from_two = SymbolTable(dict.fromkeys(examples, Symbol("", 2, MAX_SIZE)))
    branches = [*branches, *_shapes_that_differ_at_one(program)]
    guards = [(environment.replace(guard), source) for guard, source in branches]
    unrecorded = {
        guard
        for guard, _ in guards
        if guard.free_symbols <= examples.keys()
        and from_two.always_holds(guard)
        and not guard.subs(dict.fromkeys(guard.free_symbols, 1))
    }
    together = frozenset().union(*(guard.free_symbols for guard in unrecorded))

    @cache
    def agrees(ones: frozenset[Any]) -> bool:
        return _agrees(model, inputs, program, examples | dict.fromkeys(ones, 1))

    def relaxed(guard: Any) -> Any:
        own = frozenset(guard.free_symbols)
        if guard not in unrecorded or not agrees(own):
            return guard
        # One shortcut may hide another, as in `if batch == 1 and length == 1`.
        others = sympy.true if agrees(together) else ~_are_one(together - own)
        return guard | (_are_one(own) & others)

    # SymPy takes sizes for positive, so of `size == 0` we only see that it was asked.
    asks_of_zero = any(guard is sympy.true for guard, _ in branches)
    bounds = read_bounds(program, as_exported=True)
    never_empty = [
        (sympy.Ge(size, 1, evaluate=False), "")
        for size in (examples if asks_of_zero else ())
        if bounds[size].lower == 0 and not _agrees(model, inputs, program, examples | {size: 0})
    ]
    return [*never_empty, *((relaxed(guard), source) for guard, source in guards)]


def suspects(program: ExportedProgram) -> list[Guard]:
    """For a trace that could not be watched: any size may have been compared with 1."""
    return [(sympy.Ne(symbol, 1), "") for symbol in _example_sizes(program)]


def _shapes_that_differ_at_one(program: ExportedProgram) -> Iterator[Guard]:
    """The model may have read such a shape, as in `len(x[:2])` or `x.squeeze().dim()`."""
    for node in program.graph.nodes:
        if calls.name_of(node) == "aten.slice.Tensor":
            sizes = _sizes_too_short_for(node)
        else:
            sizes = squeezed_sizes(node)
        yield from ((sympy.Ne(size, 1), calls.source_of(node)) for size in sizes if size.is_Symbol)


def _sizes_too_short_for(cut: Node) -> list[Any]:
    whole, dim, *limits = calls.describe(cut).args.values()
    size, part = whole.meta["val"].shape[dim], cut.meta["val"].shape[dim]
    if isinstance(size, int) or any(isinstance(limit, Node) for limit in limits):
        return []
    traced = part if isinstance(part, int) else part.node.expr.subs(size.node.expr, 1)
    return [size.node.expr] if traced != len(range(1)[slice(*limits)]) else []


def _are_one(symbols: Collection[Any]) -> Any:
    return sympy.And(*(sympy.Eq(symbol, 1) for symbol in symbols))


def _example_sizes(program: ExportedProgram) -> dict[Any, int]:
    tensors = [value for value in user_inputs(program).values() if isinstance(value, torch.Tensor)]
    sizes: list[Any] = [n for each in tensors for n in each.shape if isinstance(n, torch.SymInt)]
    return {size.node.expr: example(size) for size in sizes if size.node.expr.is_Symbol}


def _agrees(
    model: torch.nn.Module, inputs: Any, program: ExportedProgram, sizes: dict[Any, int]
) -> bool:
    leaves, tree = pytree.tree_flatten(inputs)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            traced = user_inputs(program).values()
            leaves = [_resized(leaf, value, sizes) for leaf, value in zip(leaves, traced)]
            found, state = _run_trace(program, copy.deepcopy(leaves))
            twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
            args, kwargs = pytree.tree_unflatten(leaves, tree)
            expected = pytree.tree_leaves(twin(*args, **kwargs))
            buffers = dict(twin.named_buffers(remove_duplicate=False))
        pairs = [*zip(found, expected, strict=True), *((state[n], buffers[n]) for n in state)]
        return all(_is_close(*pair) for pair in pairs)
    except Exception:  # the model is the user's code, and need not take this size at all
        return False


def _resized(given: Any, traced: Any, sizes: dict[Any, int]) -> Any:
    if not isinstance(given, torch.Tensor):
        return given
    shape = [n if isinstance(n, int) else int(n.node.expr.subs(sizes)) for n in traced.shape]
    part = given[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
    # Examples are often zeros or ones, on which different branches agree by chance.
    return part + torch.rand_like(part) if part.is_floating_point() else part


def _run_trace(program: ExportedProgram, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Its results, and the copies of the buffers that it ran on."""
    signature, rest = program.graph_signature, iter(inputs)
    arguments, state, copies = [], {}, dict[int, Any]()
    for spec in signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(next(rest))
        elif spec.kind is InputKind.PARAMETER:
            arguments.append(constants.contents(program, spec))
        else:
            arguments.append(copy.deepcopy(constants.contents(program, spec), copies))
        if spec.kind is InputKind.BUFFER:
            state[str(spec.target)] = arguments[-1]
    outputs = list(zip(signature.output_specs, program.graph_module(*arguments)))
    state |= {str(s.target): new for s, new in outputs if s.kind is OutputKind.BUFFER_MUTATION}
    return [result for spec, result in outputs if spec.kind is OutputKind.USER_OUTPUT], state


def _is_close(found: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return bool(found == expected)
    if found.shape != expected.shape or not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    peak = float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max())
    rounding = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return torch.allclose(found, expected, rtol=0, atol=rounding * peak, equal_nan=True)

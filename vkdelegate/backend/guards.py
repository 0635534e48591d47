"""What a trace assumed of the sizes of a method's inputs. torch calls these guards.

torch keeps them beside the graph: in the shape environment, which lasts through all of a program's
lowering, or as text in a program that was loaded from a .pt2 file.
"""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from vkdelegate.backend import calls
from vkdelegate.backend.conditions import SIZE_ASSERTION, Condition
from vkdelegate.backend.symbols import SYMBOLIC, Bounds, SymbolTable, read_bounds, shape_environment
from vkdelegate.errors import ExportError
from vkdelegate.format.blob_checks import MAX_SIZE
from vkdelegate.format.graph import Symbol

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODEL_CODE_IN_TORCH = ("nn" + os.sep, "functional.py", os.path.join("_dynamo", "variables"))
_EXECUTORCH = os.path.join("", "executorch", "exir", "")
# The functions in which torch works out strides, and whether a reshape can be a view.
_ABOUT_LAYOUT = re.compile(
    r"contiguous|channels_last|stride|_view_helper|should_(swap|fold)|^(ge|__lt__|__new__|matmul)$"
)

Guard = tuple[Any, str]  # a SymPy condition, and the line of the model that it came from


@dataclass
class Trace:
    """What is known of a trace, beyond its shape environment."""

    length: int  # how many guards there were when the model's own code had run
    bounds: Bounds = field(default_factory=dict)  # as the user gave them
    saved: list[Condition] = field(default_factory=list)  # those of a .pt2 file
    branches: Sequence[Guard] = ()
    is_watched: bool = False  # whether `branches` has all that the model asked of sizes


_TRACES: WeakKeyDictionary[Any, Trace] = WeakKeyDictionary()


def remember(
    program: ExportedProgram, branches: Sequence[Guard] = (), is_watched: bool = False
) -> None:
    """Must see a program before anything decomposes it."""
    environment = shape_environment(program)
    if environment is not None and environment not in _TRACES:
        saved = [] if environment.var_to_sources else list(_saved_guards(program))
        bounds = read_bounds(program, as_exported=True)
        _TRACES[environment] = Trace(len(environment.guards), bounds, saved, branches, is_watched)


def true_bounds(program: ExportedProgram) -> Bounds:
    environment = shape_environment(program)
    trace = None if environment is None else _TRACES.get(environment)
    return read_bounds(program, as_exported=False) | (trace.bounds if trace else {})


def is_model_code(filename: str) -> bool:
    if filename.startswith(_TORCH):
        return filename.removeprefix(_TORCH).startswith(_MODEL_CODE_IN_TORCH)
    return _EXECUTORCH not in filename


def user_inputs(program: ExportedProgram) -> dict[str, Any]:
    """The example of each input of a method, by the name that the caller knows."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return {
        str(node.target): node.meta.get("val")
        for node, spec in zip(placeholders, program.graph_signature.input_specs)
        if spec.kind is InputKind.USER_INPUT
    }


def read_conditions(
    program: ExportedProgram, bounds: Bounds, more: Iterable[Guard] = ()
) -> list[Condition]:
    """All that must hold of the inputs, and that their declared shapes do not already say."""
    environment = shape_environment(program)
    if environment is None:
        return []
    trace = _TRACES.get(environment) or _find_trace(environment)
    symbols, relations = _input_symbols(program, bounds)
    guards = [*trace.branches, *_assertions(program), *_guards(environment, trace), *more]
    # Only the bounds of a tensor's sizes are checked in full.
    numbers = [
        each.node.expr for each in user_inputs(program).values() if isinstance(each, SYMBOLIC)
    ]
    table = SymbolTable({symbol: each for symbol, each in bounds.items() if symbol not in numbers})
    printer = PythonPrinter()
    found = {printer.doprint(relation): "" for relation in relations}
    for guard, source in guards:
        guard = guard.xreplace(environment.replacements)
        guard = environment.replace(guard) if guard.free_symbols - symbols.keys() else guard
        # Other symbols stand for data, or for the strides of an example.
        if guard.free_symbols <= symbols.keys() and not table.always_holds(guard):
            found.setdefault(printer.doprint(guard.xreplace(symbols)), source)
    return [*trace.saved, *(Condition(text, source) for text, source in found.items())]


def _guards(environment: Any, trace: Trace) -> Iterator[Guard]:
    """Leaves out what only concerns torch's own layouts: the plain graph has none.

    torch records no question twice, though. So such a guard stays if it may have answered a
    question of the model that we did not see, but not for sizes below 2, which torch leaves aside.
    """
    for position, guard in enumerate(environment.guards):
        frame = guard.sloc.framework_loc
        filename = getattr(frame, "filename", "")
        if is_model_code(filename):
            is_own = filename and not filename.startswith(_TORCH)
            yield guard.expr, f"{os.path.basename(filename)}:{frame.lineno}" if is_own else ""
        elif not (isinstance(guard.expr, sympy.Ne) or _ABOUT_LAYOUT.search(frame.name)):
            yield guard.expr, ""
        elif not trace.is_watched and position < trace.length and _EXECUTORCH not in filename:
            small = [sympy.Lt(each, 2, evaluate=False) for each in guard.expr.free_symbols]
            yield sympy.Or(guard.expr, *small), ""


def _assertions(program: ExportedProgram) -> Iterator[Guard]:
    """With `prefer_deferred_runtime_asserts_over_guards`, guards take this form."""
    for node in program.graph.nodes:
        if calls.name_of(node) == SIZE_ASSERTION and isinstance(node.args[0], Node):
            condition = node.args[0].meta["val"]
            if isinstance(condition, torch.SymBool):
                # `expr` would not do: it is simplified by assuming the very condition in question.
                yield condition.node._expr, ""
    for waiting in shape_environment(program).deferred_runtime_asserts.values():
        yield from ((each.expr, "") for each in waiting)


def _input_symbols(program: ExportedProgram, bounds: Bounds) -> tuple[dict[Any, Any], list[Any]]:
    """Each symbol in terms of the inputs, and the relations that no `Extent` can declare."""
    places = []
    for name, value in user_inputs(program).items():
        is_tensor = isinstance(value, torch.Tensor)
        for dim, size in enumerate(value.shape if is_tensor else (value,)):
            if isinstance(size, SYMBOLIC):
                place = sympy.Symbol(f"{name}.shape[{dim}]" if is_tensor else name, integer=True)
                places.append((place, size.node.expr, is_tensor))
    symbols: dict[Any, Any] = {}
    relations: list[Any] = []
    for place, size, is_tensor in sorted(
        places, key=lambda each: (not each[2], not each[1].is_Symbol)
    ):
        offset, term = size.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        is_linear = symbol in bounds and scale > 0
        if is_linear and symbol not in symbols:
            symbols[symbol] = FloorDiv(place - offset, scale)
            if not is_tensor:
                relations += _limits(place, size, bounds[symbol])
        elif not (is_tensor and (is_linear or size.is_number)):
            relations.append(sympy.Eq(place, size, evaluate=False))
    return symbols, [relation.xreplace(symbols) for relation in relations]


def _limits(place: Any, size: Any, bounds: Symbol) -> Iterator[Any]:
    """Those of an integer input."""
    (symbol,) = size.free_symbols
    if bounds.lower > 2:  # like torch, take a lower one for a by-product of tracing
        yield place >= size.subs(symbol, bounds.lower)
    if bounds.upper < MAX_SIZE:
        yield place <= size.subs(symbol, bounds.upper)


def _find_trace(environment: Any) -> Trace:
    """For a program that came through `to_edge`, which never shows the partitioner the original."""
    if environment.var_to_sources:
        return Trace(len(environment.guards))
    # It was loaded from a .pt2 file, and decomposing it has left its guards behind.
    for each in gc.get_objects():
        if type(each) is ExportedProgram and _is_as_loaded(each, environment):
            return Trace(0, saved=list(_saved_guards(each)))
    raise ExportError(
        "to_edge has dropped the conditions on sizes that this program was saved with. Use "
        "vkdelegate.export or to_edge_transform_and_lower, or keep the result of "
        "torch.export.load in a variable until the program is lowered."
    )


def _is_as_loaded(program: ExportedProgram, environment: Any) -> bool:
    is_retraced = any("tensor_meta" in node.meta for node in program.graph.nodes)
    return shape_environment(program) is environment and not is_retraced


def _saved_guards(program: ExportedProgram) -> Iterator[Condition]:
    names = _names_by_source(program)
    sources = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    for code in getattr(program, "_guards_code", ()):
        if ".stride()" not in code and ".storage_offset()" not in code:
            text = re.sub(sources, lambda source: names[source[0]], code)
            yield Condition(text.replace(".size()", ".shape"))


def _names_by_source(program: ExportedProgram) -> dict[str, str]:
    """Each input's name, by every way in which a saved guard may spell it."""
    names = list(user_inputs(program))
    signature: Any = program.module_call_graph[0].signature
    args, kwargs = pytree.tree_unflatten(names, signature.in_spec)
    found = {f"L['flat_args'][{position}]": name for position, name in enumerate(names)}
    for argument, value in [*zip(signature.forward_arg_names or (), args), *kwargs.items()]:
        starred, _, position = argument.rpartition("_")
        spellings = f"L[{argument!r}]", f"L[{starred!r}][{position}]", f"L['kwargs'][{argument!r}]"
        for path, name in pytree.tree_leaves_with_path(value):
            found |= {spelling + pytree.keystr(path): name for spelling in spellings}
    return found

"""Finds the calls that a model itself wants in float32, by transformers' convention."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from torch.export import ExportedProgram
from torch.fx import Node

from vkdelegate.backend import calls, constants
from vkdelegate.partitioner.marks import KEPT, mark

_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def mark_kept_modules(program: ExportedProgram, modules: Iterable[tuple[str, object]]) -> None:
    """`modules` gives a module, or its class, for each path.

    An entry of a module's list names modules or parameters at any depth below it.
    """
    entries = {
        re.compile(rf"{re.escape(path + '.' if path else '')}(.+\.)?{_glob(entry)}(\.|$)"): entry
        for path, module in modules
        for name in _LISTS
        for entry in sorted(getattr(module, name, None) or ())
    }
    if not entries:
        return
    for node in program.graph.nodes:
        if entry := _entry_for(calls.layer_of(node), entries):
            mark(node, KEPT, entry)
    for node, spec in constants.held_tensors(program).items():
        if entry := _entry_for(str(spec.target), entries):
            for reader in _readers(node):
                mark(reader, KEPT, entry)


def module_classes(program: ExportedProgram) -> list[tuple[str, object]]:
    """The class of each module that the program calls, where its name leads to it."""
    modules = {module for node in program.graph.nodes for module in calls.modules_of(node)}
    return [(path, _find_class(kind)) for path, kind in sorted(modules)]


def _find_class(name: str) -> object:
    package, _, kind = name.rpartition(".")
    while package and package not in sys.modules:
        package, _, outer = package.rpartition(".")
        kind = f"{outer}.{kind}"
    found = sys.modules.get(package)
    return reduce(lambda outer, inner: getattr(outer, inner, None), kind.split("."), found)


def _glob(entry: str) -> str:
    return re.escape(entry).replace(r"\*", ".*")


def _entry_for(path: str, entries: Mapping[re.Pattern[str], str]) -> str | None:
    return next((entry for pattern, entry in entries.items() if pattern.match(path)), None)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if calls.is_view(user):
            yield from _readers(user)

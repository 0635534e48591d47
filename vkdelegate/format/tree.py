"""The nesting of a method's inputs and outputs, from the JSON that PyTorch writes for a pytree.

Classes that the file names are never imported: they become records, or tuples if their fields have
no names.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from vkdelegate.errors import FormatError, InputError

_MAX_DEPTH = 64
_MAPPINGS = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}
_LISTS = {"builtins.list", "collections.deque"}


class Record(dict[Any, Any]):
    """Stands in for an output class. Fields are read by key, by attribute or by position."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"This output has no field {name!r}, only {list(self)}")

    def __missing__(self, key: object) -> Any:
        if isinstance(key, (int, slice)):
            return tuple(self.values())[key]
        raise KeyError(key)


class Kind(Enum):
    LEAF = auto()
    TUPLE = auto()
    LIST = auto()
    DICT = auto()
    RECORD = auto()


@dataclass(frozen=True)
class Tree:
    kind: Kind = Kind.LEAF
    children: tuple[Tree, ...] = ()
    keys: tuple[Hashable, ...] = ()  # of a dict or a record
    none_keys: tuple[Hashable, ...] = ()  # a record's fields that are always None

    def paths(self) -> list[tuple[Hashable, ...]]:
        """The keys and positions that lead to each leaf."""
        if self.kind is Kind.LEAF:
            return [()]
        steps = self.keys or range(len(self.children))
        return [
            (step, *path) for step, child in zip(steps, self.children) for path in child.paths()
        ]

    def build(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is Kind.LEAF:
            return next(leaves)
        items = [child.build(leaves) for child in self.children]
        if kind is Kind.TUPLE:
            return tuple(items)
        if kind is Kind.LIST:
            return items
        if kind is Kind.DICT:
            return dict(zip(self.keys, items))
        return Record(zip(self.keys + self.none_keys, items + [None] * len(self.none_keys)))

    def flatten(self, value: Any, where: str, leaves: list[Any]) -> None:
        """Appends the leaves of `value`, which must have this structure."""
        if self.kind is Kind.LEAF:
            leaves.append(value)
        elif self.kind in (Kind.DICT, Kind.RECORD):
            for key, child, item in zip(self.keys, self.children, self._fields(value, where)):
                child.flatten(item, f"{where}[{key!r}]", leaves)
        elif isinstance(value, (tuple, list)) and len(value) == len(self.children):
            for position, (child, item) in enumerate(zip(self.children, value)):
                child.flatten(item, f"{where}[{position}]", leaves)
        else:
            length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
            raise InputError(
                f"{where} must be a tuple or list of {len(self.children)}, as at export, "
                f"but got {type(value).__name__}{length}."
            )

    def _fields(self, value: Any, where: str) -> list[Any]:
        if isinstance(value, Mapping):
            fields = dict(value)
        elif self.kind is Kind.RECORD:
            names = [str(key) for key in self.keys + self.none_keys]
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        else:
            fields = {}
        given = [key for key in fields if fields[key] is not None or key not in self.none_keys]
        if set(given) != set(self.keys):
            found = f"the keys {given}" if given else type(value).__name__
            raise InputError(
                f"{where} must be a mapping with the keys {list(self.keys)}, as at export, "
                f"but got {found}."
            )
        return [fields[key] for key in self.keys]


def flat(count: int) -> Tree:
    return Tree(Kind.TUPLE, (Tree(),) * count)


def path_name(path: tuple[Hashable, ...], stem: str) -> str:
    """`output`, `output0`, `output0.1`, `logits` or `cache.0`."""
    name = ".".join(map(str, path))
    return name if path and isinstance(path[0], str) else stem + name


def parse(text: str) -> Tree:
    try:
        _protocol, root = json.loads(text)
        return _node(root, _MAX_DEPTH)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(
            f"The file is damaged: the structure of a method's inputs or outputs cannot be read "
            f"({type(error).__name__}: {error}). Copy or export it again."
        ) from None


def _node(spec: dict[str, Any], depth: int) -> Tree:
    if depth == 0:
        raise ValueError(f"it nests more than {_MAX_DEPTH} deep")
    name = spec["type"]
    if name is None:
        return Tree()
    children = tuple(_node(child, depth - 1) for child in spec["children_spec"])
    context = _context(spec["context"])
    if name in _MAPPINGS:
        keys = tuple(_key(key) for key in context)
        if not len(keys) == len(set(keys)) == len(children):
            raise ValueError("a dict's keys do not match its values")
        return Tree(Kind.DICT, children, keys)
    if name in _LISTS:
        return Tree(Kind.LIST, children)
    match context:
        case [list(names), list(none_names)] if _are_names(names, len(children)):  # a dataclass
            return Tree(Kind.RECORD, children, tuple(names), tuple(map(str, none_names)))
        case list(names) if _are_names(names, len(children)):
            return Tree(Kind.RECORD, children, tuple(names))
    return Tree(Kind.TUPLE, children)


def _context(context: Any) -> Any:
    """A node's keys. Most are JSON within JSON; a class's own serializer writes anything."""
    if isinstance(context, dict):
        return context.get("dict_context")
    if isinstance(context, str):
        try:
            return json.loads(context)
        except ValueError:
            return None
    return context


def _are_names(names: list[Any], count: int) -> bool:
    return len(names) == count and all(isinstance(name, str) for name in names)


def _key(key: Any) -> Hashable:
    if isinstance(key, list):
        return tuple(_key(item) for item in key)
    if isinstance(key, dict):  # a member of an enum
        return str(key["name"])
    hashable: Hashable = key
    return hashable

"""A .pte with its .ptd files, read and checked. Needs no GPU."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, TypeGuard

from vkdelegate.api.signature import CheckedMethod
from vkdelegate.errors import Error, FormatError, InputError
from vkdelegate.format import attachments, blob, bundle, pte, pte_reader, size_checks
from vkdelegate.format.graph import Graph, Role
from vkdelegate.format.source import PathOrBytes, Source
from vkdelegate.importer import wire

if TYPE_CHECKING:
    from vkdelegate.importer.methods import Part


class NamedData(Mapping[str, memoryview]):
    """The weights of several files under one set of keys."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Source | None, memoryview]] = {}

    def add(self, source: Source, entries: Mapping[str, memoryview]) -> None:
        for key, data in entries.items():
            self._entries.setdefault(key, (source, data))

    def __getitem__(self, key: str) -> memoryview:
        source, data = self._entries[key]
        if source is not None:
            source.check_unchanged()
        return data

    def __setitem__(self, key: str, data: memoryview) -> None:
        """For what the importer derives. The bytes must not be a view of a file."""
        self._entries.setdefault(key, (None, data))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class ModelFile:
    def __init__(
        self, model: PathOrBytes, data: Sequence[PathOrBytes] = (), verify_weights: bool = False
    ) -> None:
        self._verifies = verify_weights
        self.source = Source(model)
        self.test_cases = bundle.unpack(self.source)
        program = pte_reader.read_program(self.source)
        self.methods = program.methods
        for name, checks in size_checks.read(program).items():
            self.methods[name] = CheckedMethod(**vars(self.methods[name]), size_checks=checks)
        self.named_data = NamedData()
        self.named_data.add(self.source, program.named_data)
        self.data_sources: list[Source] = []
        for item in data:
            self._add_data(item)
        self._joined: dict[str, Part] = {}
        for method in list(self.methods.values()):
            self._join(method)

    @cached_property
    def files(self) -> attachments.Attachments:
        return attachments.Attachments(self.source, self.named_data)

    @property
    def graph_count(self) -> int:
        calls = (call for method in self.methods.values() for call in method.instructions)
        return sum(map(_is_ours, calls))

    def method(self, name: str | None) -> pte.Method:
        """The method of this name; for None, `forward` or else the only one that computes."""
        if name is None:
            working = [method.name for method in self.methods.values() if method.instructions]
            name = working[0] if len(working) == 1 and "forward" not in self.methods else "forward"
        if not isinstance(name, str) or name not in self.methods:
            raise InputError(
                f"{self.source.name} has no method {name!r}. Choose one of {list(self.methods)}."
            )
        return self.methods[name]

    def graphs(self, method: pte.Method) -> dict[int, Graph]:
        """The graph of each of our delegates in `method`, by the position of its instruction."""
        self.source.check_unchanged()
        graphs = {}
        for position, call in enumerate(method.instructions):
            if _is_ours(call):
                graphs[position] = self._graph(method, call, position)
                _check_call(method, call, graphs[position])
        return graphs

    def require_weights(self, method: pte.Method, graphs: Mapping[int, Graph]) -> None:
        """Makes sure that every weight is at hand, if need be from the .ptd beside the model."""
        keys = {value.data_key for graph in graphs.values() for value in graph.values} - {""}
        external = [v for v in method.values if isinstance(v, pte.Tensor) and v.external]
        keys |= {tensor.name for tensor in external}
        self._look_beside(keys)
        if missing := keys - set(self.named_data):
            searched = " or ".join(source.name for source in [self.source, *self.data_sources])
            raise FormatError(
                f"{len(missing)} of the model's weights, such as {min(missing)!r}, are not in "
                f"{searched}. Pass the .ptd file that was exported with it, as `data=` or --data."
            )
        for source in self.data_sources if external else ():
            _check_layouts(source, external)
        for graph in graphs.values() if self._verifies else ():
            self._verify(graph)

    def _verify(self, graph: Graph) -> None:
        """A weight's key is the start of its SHA-256, and the graph's checksum covers the key."""
        names = {value.data_key: value.name for value in graph.values if value.data_key}
        for key, name in names.items():
            if hashlib.sha256(self.named_data[key]).hexdigest()[:32] != key[:32]:
                raise FormatError(
                    f"The weight {name!r} does not match its checksum. Unless another backend "
                    "wrote it, the file is damaged: copy or export it again."
                )

    def _join(self, method: pte.Method) -> None:
        """Makes one delegate call of a method that ExecuTorch's Vulkan backend has cut up."""
        if any(getattr(call, "backend", "") == wire.BACKEND_ID for call in method.instructions):
            from vkdelegate.importer.methods import Part

            with suppress(Error):  # it is raised again if this method is used
                if part := Part.of_method(method):
                    self._joined[method.name], self.methods[method.name] = part, part.as_method()

    def _graph(self, method: pte.Method, call: pte.DelegateCall, position: int) -> Graph:
        if call.backend == blob.BACKEND_ID:
            return blob.read_graph(call.blob)
        from vkdelegate.importer.methods import Part

        part = self._joined.get(method.name) or Part.of_delegate(method, call)
        self._look_beside(part.data_keys())
        return part.graph(self.named_data, f"{method.name}/{position}")

    def _look_beside(self, keys: set[str]) -> None:
        if keys - set(self.named_data) and not self.data_sources and self.source.path:
            sibling = os.path.splitext(self.source.path)[0] + ".ptd"
            if os.path.isfile(sibling):
                self._add_data(sibling)

    def _add_data(self, given: PathOrBytes) -> None:
        source = Source(given)
        self.named_data.add(source, pte_reader.read_data(source))
        self.data_sources.append(source)


def _check_layouts(source: Source, tensors: list[pte.Tensor]) -> None:
    """ExecuTorch's own constants go by name, so another model's may seem to fit."""
    source.check_unchanged()
    layouts = pte_reader.read_layouts(source)
    for tensor in tensors:
        expected = tensor.dtype, tensor.shape, tensor.dim_order
        if layouts.get(tensor.name, expected) != expected:
            raise FormatError(
                f"{tensor.name!r} has another type, shape or layout in {source.name} than in the "
                "program. Pass the .ptd file that was exported with it."
            )


def _is_ours(call: object) -> TypeGuard[pte.DelegateCall]:
    return isinstance(call, pte.DelegateCall) and call.backend in wire.BACKEND_IDS


def _check_call(method: pte.Method, call: pte.DelegateCall, graph: Graph) -> None:
    """Refuses a delegate call whose arguments are not what its graph declares."""
    declared = [graph.values[index] for index in graph.inputs + graph.outputs]
    fits = len(declared) == len(call.args)
    for value, index in zip(declared, call.args):
        given = method.values[index]
        if value.role is Role.SCALAR:
            fits &= given is None or isinstance(given, (int, float))  # None: a dynamic integer
        else:
            fits &= isinstance(given, pte.Tensor) and given.dtype == str(value.dtype)
    if not fits:
        raise FormatError(
            f"The file is damaged: {method.name!r} calls a delegate with arguments that its graph "
            "does not declare. Copy or export it again."
        )

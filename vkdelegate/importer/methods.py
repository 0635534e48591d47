"""Translates the calls of a method: delegates, and the CPU operators that lie between them.

ExecuTorch's partitioner cuts a model wherever it lacks an operator; a small BERT comes in 13 parts.
Where we have all those operators, the method becomes one graph again and needs no other runtime.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vkdelegate.errors import UnsupportedError
from vkdelegate.format import pte
from vkdelegate.format.blob_checks import MAX_RANK, damaged
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Ref
from vkdelegate.importer import wire
from vkdelegate.importer.blobs import BlobTranslator, require_covered
from vkdelegate.importer.kernel_calls import MethodCall, as_call
from vkdelegate.importer.rules import Site, translate
from vkdelegate.importer.writer import Store, Writer

_TYPES = {str(dtype): dtype for dtype in DType if dtype.bits >= 8 and not dtype.is_composite}


class Part:
    """Consecutive instructions of a method that become one graph."""

    def __init__(
        self,
        method: pte.Method,
        calls: list[MethodCall],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        self._method, self._calls = method, calls
        self._blobs = [call.op for call in calls if isinstance(call.op, wire.Blob)]
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    @classmethod
    def of_delegate(cls, method: pte.Method, instruction: pte.DelegateCall) -> Part:
        call = as_call(method, instruction)
        assert call is not None
        return cls(method, [call], call.args, call.results)

    @classmethod
    def of_method(cls, method: pte.Method) -> Part | None:
        """None if some of it needs ExecuTorch's runtime."""
        found = [as_call(method, instruction) for instruction in method.instructions]
        calls = _with_views(method, [call for call in found if call]) if all(found) else None
        if calls is None:
            return None
        read = {index for call in calls for index in _read_by(method, call)}
        made = {index for call in calls for index in call.results}
        if not all(_suits_gpu(method.values[index]) for index in read | made):
            return None
        inputs = [index for index in method.inputs if index in read]
        return cls(method, calls, inputs, [*dict.fromkeys(i for i in method.outputs if i in made)])

    def as_method(self) -> pte.Method:
        """The method with this part as its only instruction."""
        call = pte.DelegateCall(wire.BACKEND_ID, memoryview(b""), self.inputs + self.outputs)
        return replace(self._method, instructions=[call])

    def data_keys(self) -> set[str]:
        return {key for blob in self._blobs for key in blob.data_keys()}

    def graph(self, store: Store, scope: str) -> Graph:
        require_covered(self._blobs)
        writer, method = Writer(store, scope), self._method
        known: dict[int, Any] = {}
        for index in self.inputs:
            name = f"input{method.inputs.index(index)}" if index in method.inputs else "a tensor"
            known[index] = writer.input(name, *_describe(method.values[index]))

        def argument(index: int, is_item: bool = False) -> Any:
            value = None if index < 0 else method.values[index]
            if index in known:
                return known[index]
            if isinstance(value, pte.References) and not is_item:
                writer.spend(len(value.indices))
                return tuple(argument(item, is_item=True) for item in value.indices)
            if isinstance(value, pte.Tensor):
                return known.setdefault(index, _constant(writer, value))
            if isinstance(value, pte.References | tuple) and is_item:
                raise damaged("its lists nest")
            writer.spend(len(value) if isinstance(value, tuple | str) else 1)
            return value

        for call in self._calls:
            args = [argument(index) for index in call.args]
            if isinstance(call.op, wire.Blob):
                results: Sequence[Any] = BlobTranslator(writer, call.op).run(args)
            else:
                results = self._kernel(writer, call.op, call, args)
            for index, result in zip(call.results, results, strict=True):
                dtype = _describe(method.values[index])[0]
                known[index] = writer.cast(result, dtype) if writer.is_tensor(result) else result
        for index in self.outputs:
            writer.output(known[index], *_describe(method.values[index]))
        return writer.finish()

    def _kernel(self, writer: Writer, op: str, call: MethodCall, args: list[Any]) -> Sequence[Any]:
        values = self._method.values
        writer.layer = f"{op.split('.')[:2][-1]}_{len(writer.graph.nodes)}"
        types = [_describe(values[index])[0] for index in call.results]
        shapes = [getattr(values[index], "shape", ()) for index in call.args]
        return translate(Site(writer, op, types, shapes), [*args, *call.literals])


def _describe(value: pte.Value) -> tuple[DType, tuple[int, ...] | None, bool]:
    if not isinstance(value, pte.Tensor):
        return DType.FLOAT32 if isinstance(value, float) else DType.INT64, None, False
    if value.dtype not in _TYPES:
        raise UnsupportedError(f"The model gives its Vulkan delegate {value.dtype}. Cast it first.")
    return _TYPES[value.dtype], value.shape, value.dynamic


def _constant(writer: Writer, tensor: pte.Tensor) -> Ref:
    data = tensor.name if tensor.external else tensor.data or memoryview(b"")
    if tensor.dtype == "float64":
        with np.errstate(over="ignore"):
            rounded = np.frombuffer(tensor.data or b"", "<f8").astype("<f4")
        return writer.array(rounded.reshape(()), DType.FLOAT32)
    return writer.constant(data, tensor.shape, _TYPES[tensor.dtype], _TYPES[tensor.dtype])


def _suits_gpu(value: pte.Value) -> bool:
    if not isinstance(value, pte.Tensor):
        return True
    if value.dtype == "float64":  # as a number in the model's source becomes
        return value.data is not None and not value.shape
    is_row_major = value.dim_order == tuple(range(len(value.shape)))
    is_readable = is_row_major or not _is_constant(value)
    return value.dtype in _TYPES and len(value.shape) <= MAX_RANK and is_readable


def _is_constant(tensor: pte.Tensor) -> bool:
    return tensor.arena is None and (tensor.external or tensor.data is not None)


def _read_by(method: pte.Method, call: MethodCall) -> Iterator[int]:
    for index in call.args:
        value = method.values[index]
        items = value.indices if isinstance(value, pte.References) else (index,)
        yield from (item for item in items if item >= 0)


def _with_views(method: pte.Method, calls: list[MethodCall]) -> list[MethodCall] | None:
    """None if the method reads a tensor that nothing has made, which is a mutable buffer."""
    addresses, restored = pte.Addresses(method), []
    addresses.fill(method.inputs)
    for call in [*calls, MethodCall("", method.outputs, ())]:
        for index in _read_by(method, call):
            value = method.values[index]
            if index in addresses.made or not isinstance(value, pte.Tensor) or _is_constant(value):
                continue
            if (base := addresses.base_of(index)) is None:
                return None
            restored.append(MethodCall("aten.view_copy", (base,), (index,), (value.shape,)))
        addresses.fill(call.results)
        restored.append(call)
    return restored[:-1]

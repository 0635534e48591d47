"""Translates one delegate of ExecuTorch's Vulkan backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.blob_checks import damaged
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Ref
from vkdelegate.format.pte import References
from vkdelegate.importer import attention, quantized, sizes, wire  # noqa: F401  (they add rules)
from vkdelegate.importer.rules import Site, is_covered, translate
from vkdelegate.importer.writer import Store, Writer


def import_blob(blob: wire.Blob, store: Store, scope: str) -> Graph:
    """The graph of a delegate whose caller is unknown. Its integers are int64."""
    writer = Writer(store, scope)
    require_covered([blob])

    def describe(index: int) -> tuple[DType, tuple[int, ...] | None, bool]:
        value = blob.values[index]
        if not isinstance(value, wire.Tensor):
            return DType.INT64, None, False
        return _widened(value.host_dtype, half=False), value.shape, True

    inputs = [writer.input(f"input{n}", *describe(index)) for n, index in enumerate(blob.inputs)]
    for index, result in zip(blob.outputs, BlobTranslator(writer, blob).run(inputs)):
        writer.output(result, *describe(index))
    return writer.finish()


def require_covered(blobs: Iterable[wire.Blob]) -> None:
    if missing := sorted({c.op for blob in blobs for c in blob.calls if not is_covered(c.op)}):
        raise UnsupportedError(
            f"This file of ExecuTorch's Vulkan backend uses {', '.join(missing)}, which vkdelegate "
            "cannot import. Export the model with vkdelegate.export."
        )


def _require_private_caches(blob: wire.Blob) -> None:
    """Each attention call gets a cache of its own, whose contents no other reader would see."""
    readers = Counter(index for call in blob.calls for index in call.args)
    readers.update(blob.outputs)
    for call in blob.calls:
        if call.op.endswith("sdpa_with_kv_cache") and any(readers[at] > 1 for at in call.args[3:5]):
            raise UnsupportedError(
                f"vkdelegate cannot import {call.op} with a cache that something else reads too."
            )


def _widened(dtype: DType, half: bool) -> DType:
    """Undoes the narrowing that `downcast_64_bit` and `force_fp16` have done."""
    if dtype is DType.FLOAT16 and half:
        return DType.FLOAT32
    return DType.INT64 if dtype is DType.INT32 else dtype


class BlobTranslator:
    def __init__(self, writer: Writer, blob: wire.Blob) -> None:
        self._writer, self._blob = writer, blob
        self._half = any(
            (value.dtype, value.host_dtype) == (DType.FLOAT16, DType.FLOAT32)
            for value in blob.values
            if isinstance(value, wire.Tensor)
        )
        writer.half |= self._half
        self._known: dict[int, Any] = {}
        self._state: dict[int, Ref] = {}
        # With `alias_buffer_mutations`, a call updates a buffer by naming it as its result.
        packed = {call.result for call in blob.calls if call.op == "et_vk.prepack"}
        self._mutated = packed & {c.result for c in blob.calls if c.op != "et_vk.prepack"}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        writer, blob = self._writer, self._blob
        writer.spend(len(blob.values))
        for index, given in zip(blob.inputs, inputs, strict=True):
            is_tensor = isinstance(blob.values[index], wire.Tensor)
            if is_tensor != writer.is_tensor(given):
                raise damaged("it is given a number for a tensor, or the reverse")
            self._known[index] = writer.cast(given, self._dtype(index)) if is_tensor else given
        _require_private_caches(blob)
        for call in blob.calls:
            self._translate(call)
        for index, state in self._state.items():
            writer.update(state, self._known[index])
        return [self._argument(index) for index in blob.outputs]

    def _translate(self, call: wire.Operation) -> None:
        writer, values = self._writer, self._blob.values
        listed = values[call.result]
        results = listed.indices if isinstance(listed, References) else (call.result,)
        writer.spend(len(call.args) + len(results))
        writer.layer = f"{call.op.split('.')[:2][-1]}_{len(writer.graph.nodes)}"
        shapes = [getattr(values[index], "shape", ()) for index in call.args]
        site = Site(writer, call.op, [self._dtype(index) for index in results], shapes)
        made = translate(site, [self._argument(index) for index in call.args])
        if call.op == "et_vk.prepack" and call.result in self._mutated:
            made = [writer.state(writer.value(made[0]))]
            self._state[call.result] = made[0]
        self._known.update(zip(results, made))

    def _dtype(self, index: int) -> DType:
        value = self._blob.values[index]
        return _widened(value.dtype, self._half) if isinstance(value, wire.Tensor) else DType.INT64

    def _argument(self, index: int, is_item: bool = False) -> Any:
        if index in self._known:
            return self._known[index]
        match value := self._blob.values[index]:
            case wire.Tensor(data=None) | wire.SymInt():
                raise damaged(f"it uses value {index} before defining it")
            case wire.Tensor(stored, _, shape, data) if data is not None:
                self._known[index] = self._writer.constant(data, shape, self._dtype(index), stored)
                return self._known[index]
            case References() | tuple() if is_item:
                raise damaged("its lists nest")
            case References(indices):
                self._writer.spend(len(indices))
                return tuple(self._argument(item, is_item=True) for item in indices)
            case tuple() | str():
                self._writer.spend(len(value))
            case float() if value.is_integer() and abs(value) < 2**31:
                return int(value)  # the exporter stores 1 as 1.0 if it has met that first
        return value

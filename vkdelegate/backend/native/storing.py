"""Adds one library to a file's named data, and points each delegate's blob at it."""

from __future__ import annotations

from collections.abc import Mapping

from executorch.exir._serialize._named_data_store import NamedDataStore

from vkdelegate.backend.native.choices import ONLY_SIZE
from vkdelegate.backend.native.methods import describe_method
from vkdelegate.backend.native.sizes import MethodSizes
from vkdelegate.backend.partition import Partition
from vkdelegate.compiler import ladder
from vkdelegate.compiler.library import Job, compile_library
from vkdelegate.errors import ExportError
from vkdelegate.format.blob import read_graph
from vkdelegate.format.native_layout import ALIGNMENT
from vkdelegate.format.native_writer import trailer, write_library


def add_library(
    methods: Mapping[str, list[Partition]],
    blobs: Mapping[Partition, bytes],
    stores: Mapping[Partition, NamedDataStore],
) -> dict[Partition, bytes]:
    """Returns the blobs with their trailers."""
    if len({tuple(each.options.native) for each in blobs}) > 1:
        raise ExportError(
            "All methods share their weights and state, so they need the same `native`."
        )
    first = next(iter(blobs), None)
    if first is None or not first.options.native:
        return dict(blobs)
    sizes = {name: MethodSizes(name, each[0].facts.sizes) for name, each in methods.items()}
    wanted = {name for each in blobs for name in each.options.native_sizes}
    _check_names(wanted, {name for each in sizes.values() for name in each.names})

    jobs: dict[Partition, Job] = {}
    described = []
    for name, partitions in methods.items():
        described += [describe_method(name, partitions, len(jobs))] if name else []
        chosen = sizes[name].choose(partitions[0].options.native_sizes)
        for each in partitions:
            calls = sizes[name].calls(each.inputs, chosen)
            jobs[each] = Job(name, read_graph(blobs[each]), calls)
    named_data = {key: data for store in stores.values() for key, data in _contents(store).items()}
    rungs = list(map(ladder.rung, first.options.native))
    library = compile_library(rungs, list(jobs.values()), named_data)
    library.methods = described
    key, data = write_library(library)
    stores[first].add_named_data(key, data, ALIGNMENT)
    return {each: blobs[each] + trailer(key, index) for index, each in enumerate(jobs)}


def _check_names(wanted: set[str], known: set[str]) -> None:
    if wanted and not known:
        raise ExportError("native_sizes has no use, since no size is dynamic. See dynamic_shapes.")
    if unknown := wanted - known - {ONLY_SIZE}:
        raise ExportError(
            f"native_sizes names {min(unknown)!r}, but the dynamic sizes are {sorted(known)}."
        )


def _contents(store: NamedDataStore) -> dict[str, memoryview]:
    return {
        key: memoryview(store.buffers[entry.buffer_index])
        for entries in (store.pte_data, *store.external_data.values())
        for key, entry in entries.items()
    }

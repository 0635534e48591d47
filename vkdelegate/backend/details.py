"""The backend that ExecuTorch calls. It finds this class by its name, which is the backend id."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from vkdelegate.backend.constants import buffer_updates
from vkdelegate.backend.graph_builder import GraphBuilder, raw_bytes
from vkdelegate.backend.halves import half_nodes
from vkdelegate.backend.native.storing import add_library
from vkdelegate.backend.options import MethodFacts, Options
from vkdelegate.backend.partition import Partition
from vkdelegate.errors import ExportError, FormatError
from vkdelegate.format.blob import write_graph
from vkdelegate.format.blob_checks import check_graph

Methods = dict[str, list[Partition]]


class VkDelegateBackend(BackendDetails):  # type: ignore[misc]
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return edge_program  # nothing here changes it, and a copy would double the weights

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        results = VkDelegateBackend.preprocess_multimethod(
            {"": [edge_program]}, {"": [compile_specs]}
        )
        return results[""][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        changed = {
            name
            for programs in edge_programs.values()
            for program in programs
            for name in (*buffer_updates(program), *MethodFacts.of(program).changed_buffers)
        }
        methods = {
            method: [
                Partition(program, Options.from_specs(specs), changed)
                for program, specs in zip(programs, compile_specs[method])
            ]
            for method, programs in edge_programs.items()
        }
        _check_kept_modules(methods)
        _check_shared_state(methods)
        names = _state_names(methods)
        halves = half_nodes([each for partitions in methods.values() for each in partitions])
        builders = {
            method: [GraphBuilder(each, halves, names[method]) for each in partitions]
            for method, partitions in methods.items()
        }
        for method, partitions in methods.items():
            _keep_input_sizes(method, partitions, builders[method][0].store)
        by_partition = dict(zip(chain(*methods.values()), chain(*builders.values())))
        blobs = {each: _serialize(builder) for each, builder in by_partition.items()}
        if any(each.options.quantize for each in chain(*methods.values())) and not any(
            each.has_quantized for each in chain(*builders.values())
        ):
            raise ExportError(
                "quantize found nothing to quantize. It applies to the float weights of linear "
                "layers and embeddings whose rows are a multiple of 32 long."
            )
        stores = {each: builder.store for each, builder in by_partition.items()}
        blobs = add_library(methods, blobs, stores)
        return {
            method: [
                PreprocessResult(
                    processed_bytes=blobs[each],
                    data_store_output=stores[each].get_named_data_store_output(),
                )
                for each in partitions
            ]
            for method, partitions in methods.items()
        }


def _serialize(builder: GraphBuilder) -> bytes:
    graph = builder.build()
    try:
        check_graph(graph)
    except FormatError as error:
        raise ExportError(f"The model does not fit the file format. {error}") from error
    return write_graph(graph)


def _keep_input_sizes(method: str, partitions: list[Partition], store: NamedDataStore) -> None:
    """A delegate checks the inputs that it takes itself. Only a lone one may take them all."""
    facts = partitions[0].facts
    taken = {facts.name_in_method(node) for node in partitions[0].inputs}
    if method:
        if facts.uses_cpu or not facts.sizes.varying <= taken:
            facts.sizes.store(method, store)
    elif any(not each.inputs <= taken for each in facts.sizes.conditions):
        raise ExportError(
            "The conditions that the trace puts on the inputs' sizes need the method's name, which "
            "this form of to_backend does not give. Use to_edge(program).to_backend(partitioner)."
        )


def _check_kept_modules(methods: Methods) -> None:
    partitions = [each for partitions in methods.values() for each in partitions]
    known = set().union(*(each.facts.modules for each in partitions))
    unknown = {name for each in partitions for name in each.options.keep_fp32} - known
    if unknown:
        raise ExportError(
            f"keep_fp32 names {sorted(unknown)}, but the model calls no such module. Use a path "
            "from model.named_modules(), or a module's class."
        )


def _check_shared_state(methods: Methods) -> None:
    on_cpu = {
        name: method
        for method, partitions in methods.items()
        for each in partitions
        for name in each.facts.cpu_buffers
    }
    for method, partitions in methods.items():
        for name in (name for each in partitions for name in each.state.values()):
            if name in on_cpu:
                raise ExportError(
                    f"The buffer {name!r} would be on the GPU in method {method!r} but on the CPU "
                    f"in method {on_cpu[name]!r}, so they could not share it. Use "
                    "vkdelegate.export, and see the partitioner's report for what stays on the CPU."
                )


def _state_names(methods: Methods) -> dict[str, dict[str, str]]:
    """New names, by method, for buffers that only happen to be called the same."""
    first: dict[str, torch.Tensor] = {}
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for method, partitions in methods.items():
        for partition in partitions:
            for node, name in partition.state.items():
                tensor, unique = partition.tensors[node], name
                while not _is_same(first.setdefault(unique, tensor), tensor):
                    unique += "'"
                names[method][name] = unique
    return names


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    alike = left.shape == right.shape and left.dtype == right.dtype
    return left is right or (alike and torch.equal(raw_bytes(left), raw_bytes(right)))

"""Show a file's methods, operators, weights, memory and what it carries. It needs no GPU.

examples:
  vkdelegate inspect model.pte
  vkdelegate inspect model.pte --method decode --json
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from vkdelegate.api.interpreter import foreign_calls
from vkdelegate.api.model_file import ModelFile
from vkdelegate.api.signature import ScalarInput, Signature, TensorInput
from vkdelegate.cli.terminal import byte_size, print_table
from vkdelegate.errors import Error, plain
from vkdelegate.format import pte
from vkdelegate.format.blob_checks import MAX_SIZE
from vkdelegate.format.graph import Graph, Role
from vkdelegate.format.native_reader import Summary, summaries
from vkdelegate.text.carried import DESCRIPTION, read_settings

_DESCRIBED = ("id", "revision", "model", "task")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pte")
    parser.add_argument("--method", help="show only this method")
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def execute(options: argparse.Namespace) -> None:
    file = ModelFile(options.model)
    methods = [file.method(options.method)] if options.method else file.methods.values()
    libraries = list(summaries(file.named_data))
    reports = [_report(file, method) | _native(method, libraries) for method in methods]
    native = [{"targets": each.targets, "bytes": each.byte_size} for each in libraries]
    described = read_settings(file.files, DESCRIPTION)
    model = {name: described[name] for name in _DESCRIBED if name in described}
    if options.json:
        whole = {
            "file": file.source.name,
            "native": native,
            "model": model,
            "files": file.files.sizes,
        }
        print(json.dumps(whole | {"methods": reports}, indent=2))
        return
    cases = "" if file.test_cases is None else f", bundled with {len(file.test_cases)} test cases"
    print(plain(f"{file.source.name}: {byte_size(len(file.source.data))}{cases}"))
    for each in libraries:
        print(f"Native code: {byte_size(each.byte_size)}, for {', '.join(each.targets)}")
    if model:
        print()
        print_table(("exported from", ""), [*model.items()])
    if file.files:
        print()
        print_table(("carries", "size"), [(n, byte_size(s)) for n, s in file.files.sizes.items()])
    for report in reports:
        _print(report)


def _report(file: ModelFile, method: pte.Method) -> dict[str, Any]:
    graphs = file.graphs(method)
    signature = Signature(method, graphs)
    unbounded = _unbounded_outputs(method, signature, graphs)
    values = [value for graph in graphs.values() for value in graph.values]
    operators = Counter(node.op for graph in graphs.values() for node in graph.nodes)
    weights: Counter[str] = Counter()
    for value in {v.data_key: v for v in values if v.role is Role.CONSTANT}.values():
        stored = value.dtype if value.stored is None else value.stored
        weights[str(stored)] += stored.byte_size(prod(n for n in value.shape if isinstance(n, int)))
    return {
        "name": method.name,
        "inputs": [_input(spec) for spec in signature.inputs],
        "outputs": [
            _output(out.name, method.values[index], unbounded.get(index))
            for out, index in zip(signature.outputs, method.outputs[len(signature.mutated) :])
        ],
        "delegates": len(graphs),
        "operators": dict(operators.most_common()),
        "outside": dict(Counter(foreign_calls(method)).most_common()),
        "weight_bytes": dict(weights.most_common()),
        "external_weights": len({v.data_key for v in values} - {"", *file.named_data}),
        **_memory(method, graphs),
    }


def _native(method: pte.Method, libraries: list[Summary]) -> dict[str, Any]:
    found = (each.methods[method.name] for each in libraries if method.name in each.methods)
    return {"native": next((each._asdict() for each in found), None)}


def _input(spec: TensorInput | ScalarInput) -> dict[str, Any]:
    report: dict[str, Any] = {"name": spec.name, "type": spec.describe()}
    if isinstance(spec, TensorInput):
        report |= {"dtype": spec.dtype, "bounds": spec.bounds}
    return report


def _unbounded_outputs(
    method: pte.Method, signature: Signature, graphs: Mapping[int, Graph]
) -> dict[int, list[int | None]]:
    """The shapes, with None for what varies, that may exceed those which ExecuTorch planned."""
    is_open = any(each.upper >= MAX_SIZE for graph in graphs.values() for each in graph.symbols)
    if any(foreign_calls(method)) or not (is_open or any(map(_is_unbounded, signature.inputs))):
        return {}
    declared = {
        index: graph.values[place].shape
        for position, graph in graphs.items()
        for index, place in zip(method.instructions[position].args, graph.inputs + graph.outputs)
    }
    return {
        index: [
            n if isinstance(n, int) else None for n in declared.get(index, [None] * len(v.shape))
        ]
        for index in method.outputs
        if isinstance(v := method.values[index], pte.Tensor) and v.dynamic
    }


def _is_unbounded(spec: TensorInput | ScalarInput) -> bool:
    if isinstance(spec, ScalarInput):
        return not spec.fixed
    return any(high >= MAX_SIZE for _, high in spec.bounds)


def _output(name: str, value: pte.Value, unbounded: list[int | None] | None) -> dict[str, Any]:
    if not isinstance(value, pte.Tensor):
        return {"name": name, "type": type(value).__name__}
    if unbounded is not None:
        text = f"{value.dtype}[{', '.join('?' if n is None else str(n) for n in unbounded)}]"
        return {"name": name, "type": text, "dtype": value.dtype, "shape": unbounded}
    text = f"{value.dtype}{list(value.shape)}{' at most' if value.dynamic else ''}"
    return {"name": name, "type": text, "dtype": value.dtype, "shape": value.shape}


def _memory(method: pte.Method, graphs: Mapping[int, Graph]) -> dict[str, Any]:
    from vkdelegate.compiler.footprint import footprint

    try:
        return {"memory_bytes": footprint(method, graphs), "problem": None}
    except Error as error:
        return {"memory_bytes": None, "problem": str(error)}


def _print(report: dict[str, Any]) -> None:
    print("\n" + plain(f"Method {report['name']}; delegates: {report['delegates']}"))
    ends = [(kind[:-1], each) for kind in ("inputs", "outputs") for each in report[kind]]
    memory = report["memory_bytes"] or {}
    tables: dict[tuple[str, ...], list[Any]] = {
        ("role", "name", "type"): [(kind, each["name"], each["type"]) for kind, each in ends],
        ("on the GPU", "calls"): [*report["operators"].items()],
        ("outside the delegates", "calls"): [*report["outside"].items()],
        ("weights", "size"): [(name, byte_size(n)) for name, n in report["weight_bytes"].items()],
        ("GPU memory", "about"): [(name, byte_size(size)) for name, size in memory.items()],
    }
    for heading, rows in tables.items():
        if rows:
            print()
            print_table(heading, rows)
    if native := report["native"]:
        print(f"\nIts native code is for {native['sizes']}.")
        if native["obstacle"]:
            print(f"Only ExecuTorch's backend runs that code, since {native['obstacle']}.")
    if report["outside"]:
        print("\nWhat lies outside the delegates needs ExecuTorch's runtime.")
    if report["external_weights"]:
        print(f"\n{report['external_weights']} weights are in a .ptd file.")
    if report["problem"]:
        print(f"\nIt cannot be planned at its largest shapes. {report['problem']}")

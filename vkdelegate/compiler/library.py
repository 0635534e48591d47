"""Compiles all of a file's graphs ahead of time, for each rung and each set of inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from math import prod
from typing import NamedTuple

from vkdelegate.compiler.compiler import Compiler, GraphCompiler, Input
from vkdelegate.compiler.workers import Call, compile_all
from vkdelegate.errors import Error, ExportError, InputError, UnsupportedError
from vkdelegate.format.executable import Executable
from vkdelegate.format.flow import REPEAT
from vkdelegate.format.graph import Graph
from vkdelegate.format.native import Delegate, Key, Library, Rung
from vkdelegate.format.native_tapes import Taper, bits_of

Sizes = tuple[tuple[str, int], ...]  # a number for each of a method's dynamic sizes, by name

_SHORTEST_RUN = 4  # that is not spelled out


class Job(NamedTuple):
    method: str
    graph: Graph
    calls: Mapping[Sizes, Call]


def compile_library(
    rungs: list[Rung], jobs: Sequence[Job], named_data: Mapping[str, memoryview]
) -> Library:
    library = Library(rungs)
    for rung in rungs:
        compiler = Compiler(rung.target, named_data, shares_weights=len(jobs) > 1)
        taper = Taper(library, rung, named_data)
        for job in jobs:
            try:
                rung.delegates.append(_delegate(job, compiler.prepare(job.graph), taper))
            except UnsupportedError as error:
                raise ExportError(
                    f"{job.method!r} cannot be compiled for the target {rung.target.name!r}: "
                    f"{str(error).rstrip('.')}. Name other targets in native=[...]."
                ) from error
    return library


def _delegate(job: Job, compiler: GraphCompiler, taper: Taper) -> Delegate:
    """Leaves out the sizes that the graph refuses, as it would refuse a call."""
    keys = {sizes: _key(inputs) for sizes, inputs in job.calls.items()}
    calls = {keys[sizes]: inputs for sizes, inputs in job.calls.items()}
    tapes: dict[Key, bytes] = {}
    refusal: Error | None = None
    with closing(compile_all(compiler, list(calls.values()))) as results:
        for key, result in zip(calls, results):
            if not isinstance(result, Error):
                tapes[key] = taper.tape(_whole(job, result))
            # A `Dim` starts at 0 unasked, where much has no meaning.
            elif isinstance(result, InputError) or (
                isinstance(result, UnsupportedError) and 0 in key
            ):
                refusal = result
            else:
                raise result
    if not tapes:
        raise ExportError(f"{job.method!r} runs at none of the sizes to compile. {refusal}")
    return Delegate(describe_sizes([sizes for sizes in keys if keys[sizes] in tapes]), tapes)


def _key(inputs: Call) -> Key:
    each_ones = (each.shape if isinstance(each, Input) else [bits_of(each)] for each in inputs)
    return tuple(number for numbers in each_ones for number in numbers)


def _whole(job: Job, executable: Executable) -> Executable:
    if rest := executable.rest:
        remedy = "Bound that size with torch._check or a slice, write the call with a mask instead"
        if rest.call and rest.call.op == REPEAT:
            remedy = "Give `max_turns` the fewest turns that will do"
        raise ExportError(
            f"native cannot compile {job.method!r} ahead of time, as the host would have to read "
            f"data in mid-call: {rest.reason}. {remedy}, or export without `native`."
        )
    return executable


def describe_sizes(all_sizes: Sequence[Sizes]) -> str:
    """Such as `batch = 1, 4; length = 1 to 512`."""
    names = [name for name, _ in all_sizes[0]]
    axes = [sorted({sizes[at][1] for sizes in all_sizes}) for at in range(len(names))]
    text = "; ".join(f"{name} = {_runs(axis)}" for name, axis in zip(names, axes))
    is_whole = len(all_sizes) == prod(map(len, axes))
    return (text if is_whole else f"{text}, where the model allows them together") or "fixed sizes"


def _runs(numbers: list[int]) -> str:
    parts, at = [], 0
    while at < len(numbers):
        step, end = numbers[min(at + 1, len(numbers) - 1)] - numbers[at], at
        while end + 1 < len(numbers) and numbers[end + 1] - numbers[end] == step:
            end += 1
        if end - at < _SHORTEST_RUN - 1:
            parts.append(str(numbers[at]))
            at += 1
        else:
            parts.append(f"{numbers[at]} to {numbers[end]}" + f" in steps of {step}" * (step > 1))
            at = end + 1
    return ", ".join(parts)

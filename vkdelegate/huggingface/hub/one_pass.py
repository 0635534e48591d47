"""Exports a model that answers in one call, such as a classifier."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from vkdelegate.api.comparison import difference
from vkdelegate.api.encoding import MASK, TOKENS
from vkdelegate.api.model import Model
from vkdelegate.backend.guards import user_inputs
from vkdelegate.errors import ExportError
from vkdelegate.huggingface.hub.padding import exact_padding
from vkdelegate.huggingface.hub.samples import LARGEST_BATCH, TYPES, Inputs, Samples
from vkdelegate.pytorch.export import export, trace

Place = tuple[str, int]  # an input and one of its axes

_USUAL_VALUES = {MASK: 1, "pixel_mask": 1, TYPES: 0}
_MOST_NATIVE_LENGTHS = 1024


class OnePass:
    def __init__(self, model: Any, samples: Samples, left_out: set[str]) -> None:
        if getattr(model.config, "pad_token_id", 0) is None and _scores_last_token(model):
            # It could not tell where a row ends, and so takes one at a time.
            samples = Samples(list(map(_first_row, samples.usual)), samples.extreme)
        self._model, self._samples, self._sizes = model, samples.usual, _varying_sizes(samples)
        self._forward = _Forward(model, left_out)

    def describe(self, files: Mapping[str, bytes]) -> dict[str, Any]:
        """What lets a stand-in for the model be called like the model."""
        example = self._samples[0]
        try:
            output = type(self._forward.output(example))
        except Exception as error:
            raise ExportError(
                f"The model fails in PyTorch on an example of {', '.join(example)} "
                f"({type(error).__name__}: {error}). In Python, vkdelegate.export takes it with an "
                "example of yours."
            ) from error
        longest = next((n for places, n in self._sizes.items() if (TOKENS, 1) in places), 0)
        token = getattr(self._model.config, "pad_token_id", None) or 0
        padding = exact_padding(self._forward, self._samples, max(token, 0), longest)
        return {
            "output": [output.__module__, output.__name__],
            "padding": padding and asdict(padding),
            "defaults": {n: v for n, v in _USUAL_VALUES.items() if self._is_default(n, v)},
        }

    def write(self, path: Path, **options: Any) -> None:
        example = self._samples[0]
        shapes: dict[str, dict[int, Any]] = {name: {} for name in example}
        for places, largest in self._sizes.items():
            for name, axis in places:
                shapes[name][axis] = Dim.AUTO(max=largest)  # it stays fixed if the model needs that
        declared = list(inspect.signature(self._model.forward).parameters)
        names = sorted(example, key=[*declared, *example].index)
        method = _Method(self._forward, names, list(self._sizes))
        program = trace(method, [example[name] for name in names], None, shapes, strict=False)
        if options.get("native"):
            options.setdefault("native_sizes", self._native_sizes(program) or None)
        export(program, path=path, **options)

    def measure(self, loaded: Model) -> float:
        # Together, since a single score may be near 0.
        found, expected = (
            _joined([forward(**each) for each in self._samples])
            for forward in (loaded, self._forward)
        )
        return max(map(difference, found, expected))

    def _is_default(self, name: str, value: int) -> bool:
        """Whether leaving this input out is the same as filling it with this value."""
        *_, inputs = self._samples
        if name not in inputs:
            return False
        filled = self._forward(**inputs | {name: torch.full_like(inputs[name], value)})
        without = self._forward(**{key: each for key, each in inputs.items() if key != name})
        return max(map(difference, _joined([filled]), _joined([without]))) < 1e-5

    def _native_sizes(self, program: ExportedProgram) -> dict[str, Any]:
        """One row, with any number of tokens, or else at the example's size."""
        traced, sizes = user_inputs(program), {}
        for ((name, axis), *_), largest in self._sizes.items():
            if isinstance(traced[name].shape[axis], torch.SymInt):
                lengths = range(1, min(largest, _MOST_NATIVE_LENGTHS) + 1)
                others = lengths if name == TOKENS else [self._samples[0][name].shape[axis]]
                sizes[f"{name}.shape[{axis}]"] = others if axis else [1]
        return sizes


class _Forward:
    """Calls the model for a plain dict of tensors."""

    def __init__(self, model: Any, left_out: set[str]) -> None:
        self.model, self._left_out = model, left_out

    def output(self, inputs: Inputs) -> Any:
        has_cache = getattr(self.model.config, "use_cache", False)
        return self.model(**inputs, return_dict=True, **{"use_cache": False} if has_cache else {})

    def __call__(self, **inputs: torch.Tensor) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.output(inputs).items()
            if name not in self._left_out and pytree.tree_all(torch.is_tensor, value)
        }


class _Method(torch.nn.Module):
    """The same, with one parameter for each input, so that the file has their names."""

    def __init__(self, call: _Forward, names: list[str], alike: list[tuple[Place, ...]]) -> None:
        super().__init__()
        self.model = call.model

        def forward(*values: torch.Tensor) -> dict[str, Any]:
            inputs = dict(zip(names, values))
            for places in alike:
                first, *others = (inputs[name].shape[axis] for name, axis in places)
                for size in others:
                    torch._check(size == first)
            return call(**inputs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _varying_sizes(samples: Samples) -> dict[tuple[Place, ...], int]:
    """The largest value of each, by the places that have it."""
    by_values: dict[tuple[int, ...], list[Place]] = defaultdict(list)
    for name, example in samples.usual[0].items():
        for axis in range(example.dim()):
            values = (each[name].shape[axis] for each in samples.usual + samples.extreme)
            by_values[tuple(values)].append((name, axis))
    return {
        tuple(places): max(values) if places[0][1] else LARGEST_BATCH
        for values, places in by_values.items()
        if len(set(values)) > 1
    }


def _scores_last_token(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")


def _first_row(inputs: Inputs) -> Inputs:
    return {name: values[:1] for name, values in inputs.items()}


def _joined(results: list[dict[str, Any]]) -> list[Any]:
    """The elements of each output, from all of these calls."""
    by_output = zip(*map(pytree.tree_leaves, results))
    return [torch.cat([each.flatten() for each in same]).numpy() for same in by_output]

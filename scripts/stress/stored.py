"""The model files in tests/stored, each with calls and what PyTorch answered. Needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkdelegate

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "stored"


class Call(NamedTuple):
    method: str
    inputs: list[NDArray[Any]]
    outputs: list[NDArray[Any]]

    def run(self, model: vkdelegate.Model) -> list[Any]:
        results = model.method(self.method)(*self.inputs)
        return list(results) if isinstance(results, tuple) else [results]


@dataclass(frozen=True)
class Stored:
    name: str
    program: bytes
    data: bytes | None  # its .ptd
    calls: list[Call]  # in order, since they may change state
    tolerance: float  # relative to an output's largest magnitude

    def load(self) -> vkdelegate.Model:
        return vkdelegate.load(self.program, data=self.data)

    def assert_answers(self, model: vkdelegate.Model) -> None:
        for call in self.calls:
            self.assert_outputs(call, call.run(model))

    def assert_outputs(self, call: Call, outputs: Sequence[Any]) -> None:
        for actual, expected in zip(outputs, call.outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            scale = np.abs(expected).max(initial=0) if expected.dtype.kind in "fc" else 0
            np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance * scale)


@cache
def names() -> list[str]:
    """Such as `v1/state`."""
    return [f"{path.parent.name}/{path.stem}" for path in sorted(FOLDER.glob("*/*.pte"))]


@cache
def read(name: str) -> Stored:
    program, data, record = (FOLDER / f"{name}.{suffix}" for suffix in ("pte", "ptd", "npz"))
    with np.load(record) as arrays:

        def listed(prefix: str) -> list[NDArray[Any]]:
            return [arrays[key] for key in arrays if key.startswith(prefix)]

        calls = [
            Call(str(method), listed(f"{at}.input"), listed(f"{at}.output"))
            for at, method in enumerate(arrays["methods"])
        ]
        weights = data.read_bytes() if data.exists() else None
        return Stored(name, program.read_bytes(), weights, calls, float(arrays["tolerance"]))


def write_calls(program: Path, calls: Sequence[Call], tolerance: float) -> None:
    arrays: dict[str, Any] = {"methods": [call.method for call in calls], "tolerance": tolerance}
    for at, call in enumerate(calls):
        arrays |= {f"{at}.input{index}": each for index, each in enumerate(call.inputs)}
        arrays |= {f"{at}.output{index}": each for index, each in enumerate(call.outputs)}
    np.savez_compressed(program.with_suffix(".npz"), **arrays)

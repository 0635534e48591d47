"""Exports a case, runs it, and measures how far it is from eager PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import vkdelegate
from scripts.models.cases import Case
from vkdelegate.format.pte import DelegateCall
from vkdelegate.format.pte_reader import read_program
from vkdelegate.format.source import Source


@dataclass(frozen=True)
class Comparison:
    """The worst figures over all calls and outputs. One NaN makes them NaN."""

    delegates: int
    on_cpu: list[str]
    absolute: float
    relative: float  # to the largest magnitude in the output
    cosine: float  # of vectors along the last dimension


def export(case: Case, precision: str = "fp32") -> Any:
    return vkdelegate.export(
        case.module, kwargs=case.calls[0], dynamic_shapes=case.dynamic_shapes, precision=precision
    )


@torch.no_grad()
def compare(case: Case, program: bytes) -> Comparison:
    figures = []
    with vkdelegate.load(program) as model:
        for call in case.calls:
            outputs = _tensors(model(**call)), _tensors(case.module(**call))
            figures += [_figures(*pair) for pair in zip(*outputs, strict=True)]
    absolute, relative, distance = torch.stack(figures).amax(0).tolist()
    steps = read_program(Source(program)).methods["forward"].instructions
    on_cpu = [step.operator for step in steps if not isinstance(step, DelegateCall)]
    return Comparison(len(steps) - len(on_cpu), on_cpu, absolute, relative, 1 - distance)


def _tensors(output: Any) -> list[torch.Tensor]:
    return pytree.tree_leaves(dict(output) if isinstance(output, dict) else output)


def _figures(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return torch.full((3,), torch.nan, dtype=torch.float64)
    found, expected = found.double(), expected.double()
    error = (found - expected).abs().max()
    cosine = torch.cosine_similarity(found, expected, dim=-1).min()
    return torch.stack([error, error / expected.abs().max(), 1 - cosine])

import math

import pytest
import torch
from exporting import Wrap, assert_matches, export
from harness import check, rand


def test_nonzero_static_cuts_and_fills(level):
    def found(*tensors):
        return [torch.nonzero_static(x, size=size) for x in tensors for size in (0, 4, 70)]

    odd = torch.tensor([0.0, -0.0, math.nan, -math.inf, 0.0, 1e-30])
    check(
        found, rand(3, 4, 5, dtype=torch.bool), odd, torch.zeros(2, 3), torch.ones(5).long() << 32
    )


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (70, 500)])
def test_nonzero_static_of_any_shape(shape):
    def found(x):
        return torch.nonzero_static(x.transpose(0, -1), size=x.numel() + 2, fill_value=-7)

    check(found, rand(*shape).relu())


def test_nonzero_static_exports_whole():
    model = Wrap(lambda self, x: torch.nonzero_static(x > 0, size=9))
    exported = export(model, rand(4, 5))
    assert "aten.nonzero_static" in [node.op for node in exported.graph.nodes]
    assert_matches(exported, model, (rand(4, 5),), (-torch.ones(4, 5),))

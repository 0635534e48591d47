import math

import pytest
import torch
from exporting import Wrap, export
from harness import check, rand
from torch.special import i0, i0e

SIZES = torch.cat([torch.logspace(-30, 0, 100), torch.linspace(0, 88, 4401)])
FUNCTIONS = pytest.mark.parametrize("function", [i0, i0e], ids=["i0", "i0e"])


@pytest.mark.parametrize(
    ("function", "sizes"),
    [(i0, SIZES), (i0e, torch.cat([SIZES, torch.logspace(2, 38, 100)]))],
    ids=["i0", "i0e"],
)
def test_each_element_is_accurate(function, sizes):
    """As ratios, since `check` measures errors against the largest result."""
    x = torch.cat([sizes, -sizes])
    check(lambda x, exact: function(x) / exact, x, function(x.double()).float(), tolerance=2e-6)


@FUNCTIONS
def test_the_ends_of_the_range(function):
    check(function, torch.tensor([0.0, -0.0, 89, -100, math.inf, -math.inf, math.nan]))


@FUNCTIONS
def test_other_types_and_shapes(function):
    narrow = rand(3, 5, dtype=torch.float16).T, rand(dtype=torch.bfloat16), rand(0, 3)
    whole = torch.arange(-4, 5), rand(7, dtype=torch.bool)
    check(lambda *inputs: [function(x) for x in inputs], *narrow, *whole)


def test_they_fuse():
    assert check(lambda x: torch.i0(x) - i0e(x).log(), rand(5, 7)) == ["pointwise"]


def test_fp16_holds_what_exceeds_its_range():
    """Sorting makes it store the results."""
    model = Wrap(lambda self, x: (i0(x).sort().values + x, i0e(x).sort().values + x))
    x = torch.linspace(0, 40, 81)
    exported = export(model, x / 40, precision="fp16")
    assert {"aten.i0", "aten.special_i0e"} <= {node.op for node in exported.graph.nodes}
    with exported.load() as loaded:
        torch.testing.assert_close(tuple(loaded(x)), model(x), rtol=2e-3, atol=0)

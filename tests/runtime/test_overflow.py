"""A finite value that becomes infinite only because it is stored as a half is an error."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, export
from harness import assert_matches, check, rand, record, to_array, to_tensor
from torch import nn

import vkdelegate
from vkdelegate.backend.operators import attend

WEIGHT, FILTERS, TAPS = rand(16, 16).abs(), rand(8, 8, 3, 3).abs(), rand(8, 1, 3, 3).abs()
# The reduction at the end makes each store what came before it.
WRITERS = {
    "element-wise": lambda x: (x * 2).view(-1, 16) @ WEIGHT,
    "lone elements": lambda x: (x[..., :3] * 2).sort().values,
    "product": lambda x: (x.view(-1, 16) @ WEIGHT).amax(0),
    "few rows": lambda x: (x.view(-1, 16)[:2] @ WEIGHT).amax(0),
    "convolution": lambda x: F.conv2d(x, FILTERS).amax(1),
    "depthwise": lambda x: F.conv2d(x, TAPS, groups=8).amax(1),
    "reduction": lambda x: x.sum(3).amax(1),
    "running total": lambda x: x.cumsum(3).amax(1),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_kernel_overflows_in_silence(writer, level):
    function, small = WRITERS[writer], rand(1, 8, 4, 16)
    large, delegate = torch.full_like(small, -4e4), record(function, [small], half=True)
    try:
        (result,) = delegate.run([to_array(large)])
    except vkdelegate.InputError as error:
        assert "keep_fp32" in str(error)
    else:  # what is fused is never stored
        assert_matches(to_tensor(result), function(large), 4e-3)
    assert_matches(to_tensor(delegate.run([to_array(small)])[0]), function(small), 4e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_limit_is_where_rounding_gives_infinity(sign):
    x = torch.zeros(8, 16)
    delegate = record(lambda x: (x @ torch.ones(16, 16)).amax(0), [x], half=True)
    x[3, 5:7] = torch.tensor([65504.0, 15.5]) * sign
    assert np.isfinite(delegate.run([to_array(x)])[0]).all()
    x[3, 6] = 16.0 * sign
    with pytest.raises(vkdelegate.InputError, match="65,504"):
        delegate.run([to_array(x)])


def test_what_was_infinite_already_or_is_half_in_the_model_is_no_error():
    x = rand(8, 16)
    x[0, 0], x[1, 1], x[2, 2] = math.inf, -math.inf, math.nan
    check(lambda x: (x @ WEIGHT).amax(1), x, half=True)
    check(lambda x: (x @ WEIGHT.half()).amax(1), torch.full((8, 16), 4e4).half())
    check(lambda x: (x.half() @ WEIGHT.half()).float().amax(1), torch.full((8, 16), 1e5), half=True)


def test_the_error_names_the_first_layer_that_overflows():
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(3)], nn.LayerNorm(32)).eval()
    model[1].weight.data *= 300
    with export(model, rand(8, 32), precision="fp16").load() as loaded:
        with pytest.raises(vkdelegate.InputError, match=r"in 1 is beyond.*precision='fp32'"):
            loaded(rand(8, 32) * 1000)
        assert loaded(rand(8, 32)).isfinite().all()


def test_state_that_is_stored_as_halves():
    def write(self, row, value):
        return self.table.index_copy_(0, row, value).amax(0)

    model, row = Wrap(write, table=torch.zeros(4, 8)), torch.tensor([1])
    loaded = export(model, row, rand(1, 8), precision="fp16").load()
    with pytest.raises(vkdelegate.InputError, match="65,504"):
        loaded(row, torch.full((1, 8), 1e5))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("large", ["key", "value"])
def test_a_cache_of_halves(level, tokens, large):
    given = {name: rand(1, 1, tokens, 8) for name in ("query", "key", "value")}
    inputs = [*given.values(), torch.zeros(1, 1, 2, 4, 8).half(), torch.tensor([0])]
    delegate = record(lambda *each: attend(*each, 1.0, None)[1], inputs)
    given[large][0, 0, -1, 2] = 1e5
    with pytest.raises(vkdelegate.InputError, match="65,504"):
        delegate.run([to_array(each) for each in inputs])

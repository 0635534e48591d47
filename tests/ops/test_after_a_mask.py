"""Operators on tensors whose sizes depend on data, with nothing but poison in their padding."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches, rand, record, to_array, to_tensor

from vkdelegate import InputError
from vkdelegate.ops import OPERATORS
from vkdelegate.ops.bounded.table import FAMILY_RULES, RULES

ROWS = 7
_source = torch.Generator().manual_seed(0)
W, KERNEL = torch.randn(4, 4, generator=_source), torch.randn(4, 4, 3, generator=_source)
attend = F.scaled_dot_product_attention


def codes(y):
    """A valid index below 4 for each row."""
    return (y[:, 0].abs() * 5).long() % 4


def ranks(y):
    return y[:, 0].argsort(stable=True)


def spectra(y):
    y = torch.cat([W[:1], y])  # PyTorch transforms no empty batch
    odd = torch.fft.rfft(y[:, :3])
    pairs = torch.view_as_complex(torch.view_as_real(odd) * 2)
    return torch.fft.irfft(torch.fft.fft(torch.polar(y[:, :2], y[:, 2:]) + pairs), 4)


def matrices(y):
    a = y.view(-1, 2, 2).tanh() + 3 * torch.eye(2)
    x = torch.linalg.solve_ex(a, y.view(-1, 2, 2), check_errors=True)[0]
    x = x + torch.linalg.inv_ex(a, check_errors=True)[0] * a.det()[:, None, None]
    return (x + torch.linalg.svdvals(a)[:, None]).reshape(-1, 4)


# Each takes and gives rows of four floats. These need no help from the host.
PADDED = {
    "elementwise": lambda y: torch.where(y > 0, y.tanh() * W[0], y[:, :1] - y),
    "integers": lambda y: y + 7 // (codes(y) + 1)[:, None],
    "linear": lambda y: F.layer_norm(F.linear(y, W, W[0]), (4,)),
    "gram": lambda y: y.T @ y,
    "pairs": lambda y: (y @ y.T).softmax(1) @ y,
    "attention": lambda y: attend(y[1:], y, y, is_causal=True) + attend(y[1:], y, y, y[:, 0] > -1),
    "triangle": lambda y: y.tril(1) - y.triu() / 2,
    "overwritten": lambda y: y.slice_scatter(y[:-1:2] * 2, 0, 1, None, 2).select_scatter(
        W[0], 0, -1
    ),
    "sampled": lambda y: (
        F.grid_sample(W[None, None], y.view(1, -1, 2, 2), align_corners=True).view(-1, 2) @ W[:2]
    ),
    "searched": lambda y: torch.cdist(y, W, 1.0) + torch.bucketize(y, W[0].sort().values),
    "centred": lambda y: y - y.mean(0),
    "spread": lambda y: torch.stack(
        [y.sum(0), y.prod(0), y.var(0, correction=0), y.norm(dim=0), y.logsumexp(0)]
    ),
    "extremes": lambda y: torch.stack([y.amax(0), *y.min(0), y.argmax(0), (y > 0).all(0)]),
    "softmax": lambda y: y.log_softmax(0),
    "cumsum": lambda y: y.cumsum(0) + y.cummax(0).values,
    "sort": lambda y: y.sort(0, descending=True).values + y.sort(0).values / 2,
    "topk": lambda y: y.topk(2, 0).values,
    "reordered": lambda y: y[ranks(y)].flip(0),
    "gather": lambda y: y.gather(0, y.argsort(dim=0, stable=True)),
    "lookup": lambda y: (
        F.embedding(codes(y), W) + W[:, -1 - codes(y)].T + W.index_select(0, codes(y))
    ),
    "mask": lambda y: y[y[:, 1] > -0.5],
    "mask across": lambda y: y.T[:, y[:, 2] < 1].T,
    "elements": lambda y: y.masked_select(y > 0)[:, None] * W[0],
    "nonzero": lambda y: (y > 0).nonzero().float() @ W[:2],
    "slices": lambda y: torch.cat([y[1::2], W[:1], y[-2:], y[:3], y[:-1]]),
    "ends": lambda y: torch.stack([y[0], y[-1]]),
    "columns": lambda y: torch.cat(y.split([1, 3], 1)[::-1], 1).roll(1, 1),
    "reshaped": lambda y: y.reshape(-1, 2, 2).transpose(1, 2).reshape(-1, 4),
    "padded": lambda y: F.pad(y, (1, -1, 2, -1), value=0.5),
    "convolution": lambda y: F.conv1d(y.T[None], KERNEL, stride=2, padding=1)[0].T,
    "transposed": lambda y: F.conv_transpose1d(y.T[None], KERNEL, stride=2, padding=1)[0].T,
    "images": lambda y: F.max_pool1d(F.conv1d(y[:, None], KERNEL[:2, :1], padding=1), 2).view(
        -1, 4
    ),
    "index_add": lambda y: W.index_add(0, codes(y), y),
    "index_put": lambda y: W.index_put((codes(y),), y),
    "scatter": lambda y: y.scatter(1, codes(y)[:, None], 2.0).scatter_add(0, y.argsort(0), y),
    "put under a mask": lambda y: y.index_put((y > 0,), y[y > 0] * 2 + 1),
    "unique": lambda y: torch.stack([*codes(y).unique(return_counts=True)] * 2, 1).float(),
    "unique rows": lambda y: y.sign().unique(dim=0),
    "inverse": lambda y: y + codes(y).unique_consecutive(return_inverse=True)[1][:, None],
    "spectra": spectra,
    "matrices": matrices,
    "drawn": lambda y: y + torch.bernoulli(y.gt(0).float()) + torch.rand_like(y).floor(),
}
# These wait for the host to read the size.
WAITING = {
    "median": lambda y: y - y.median(0).values,
    "roll": lambda y: y.roll(1, 0),
    "resized": lambda y: F.interpolate(y.T[None], scale_factor=1.5, mode="linear")[0].T,
    "pooled": lambda y: F.avg_pool1d(y.T, 2).T,
    "repeated": lambda y: y.repeat(2, 1),
    "interleaved": lambda y: y.repeat_interleave(codes(y), 0),
    "bins": lambda y: codes(y).bincount(minlength=2)[:, None] + W[0],
}
STEPS = PADDED | WAITING


def poisoned(count):
    mask = torch.randperm(ROWS) < count
    poison = torch.tensor([torch.nan, torch.inf, -1e30, 0.0]).roll(int(torch.randint(4, ())))
    return torch.where(mask[:, None], rand(ROWS, 4), poison), mask


def after_mask(*steps):
    def function(x, mask):
        y = x[mask]
        for step in steps:
            y = step(y)
        return y

    return function


def compare(function, counts):
    """One graph serves all counts. Returns it, unless eager PyTorch refuses every one of them."""
    outcomes, delegate = [], None
    for inputs in map(poisoned, counts):
        try:
            outcomes.append((inputs, function(*inputs)))
            delegate = delegate or record(function, inputs)
        except (IndexError, RuntimeError):  # as for the maximum of nothing
            outcomes.append((inputs, None))
    for inputs, expected in outcomes if delegate else ():
        arrays = list(map(to_array, inputs))
        if expected is not None:
            assert_matches(to_tensor(delegate.run(arrays)[0]), expected, 2e-4)
        elif not delegate.plan(arrays).executable.rest:
            with pytest.raises(InputError):
                delegate.run(arrays)
    return delegate


@pytest.mark.parametrize("name", STEPS)
def test_each_step(name):
    function = after_mask(STEPS[name])
    if name in WAITING:  # the recording holds the sizes that it saw
        delegate, *_ = [compare(function, [count]) for count in (4, 0, 1)]
    else:
        delegate = compare(function, (4, 0, 1, ROWS))
    rest = delegate.plan(list(map(to_array, poisoned(4)))).executable.rest
    assert bool(rest) == (name in WAITING), rest and rest.reason


@pytest.mark.parametrize("seed", range(6))
def test_random_steps(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setenv("VKDELEGATE_FEATURES", "baseline")
    torch.manual_seed(seed)
    steps = random.Random(seed).choices(list(STEPS.values()), k=3)
    counts = (0, 1, 3)[seed % 3], 1, ROWS, ROWS
    assert any(compare(after_mask(*steps), [count]) for count in counts)


def test_the_families_that_share_a_rule_are_elementwise():
    """Any other operator among them would give wrong answers on padded tensors."""
    untagged = set()
    for name, operator in OPERATORS.items():
        if operator.family in FAMILY_RULES and name not in RULES:
            _, packet, *overload = name.split(".")
            target = getattr(getattr(torch.ops.aten, packet), (*overload, "default")[0])
            untagged |= set() if torch.Tag.pointwise in target.tags else {packet}
    assert untagged <= {"_prelu_kernel", "hardswish", "masked_fill", "rsub"}


def test_every_rule_is_an_operators():
    assert RULES.keys() <= OPERATORS.keys()

"""Statistics for random results. The seeds are fixed, so a test that passes once always does."""

import itertools
import math

import torch
from harness import record, to_array, to_tensor


def draw(function, *inputs):
    """The results of one call on the GPU."""
    return list(map(to_tensor, record(function, inputs).run(list(map(to_array, inputs)))))


def assert_same_distribution(found, expected, name=""):
    """Kolmogorov and Smirnov's test, which a sound generator fails once in 100,000 times."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    samples = [each.flatten().double().sort().values for each in (found, expected)]
    ours, theirs = (torch.searchsorted(each, torch.cat(samples), right=True) for each in samples)
    gap = (ours - theirs).abs().max() / found.numel()
    assert gap < math.sqrt(math.log(2e5) / found.numel()), name


def assert_independent(*samples):
    """No two are correlated, also when one is shifted by a place, or both are folded."""
    rows = torch.stack([torch.as_tensor(each).flatten().double() for each in samples])
    rows = rows - rows.mean(1, keepdim=True)
    for view in (rows, rows.abs()):
        for one, other in itertools.permutations(view, 2):
            for shift in (0, 1):
                correlation = torch.corrcoef(torch.stack([one, other.roll(shift)]))[0, 1]
                assert correlation.abs() < 5 / math.sqrt(len(one))

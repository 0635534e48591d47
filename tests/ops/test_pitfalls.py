"""Kinds of fault that Vulkan inference is prone to, each through a real export as one delegate."""

import math

import torch
import torch.nn.functional as F
from exporting import Wrap, export
from harness import HALF_PRECISION_TOLERANCE, assert_matches
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

HALF = {"precision": "fp16", "tolerance": HALF_PRECISION_TOLERANCE}


def check(model, *inputs, then=(), tolerance=None, **options):
    """Compares with eager on `inputs`, and on each tuple of them in `then`."""
    function = model
    if not isinstance(model, nn.Module):
        model = Wrap(lambda self, *inputs: function(*inputs))
    exported = export(model, *inputs, **options)
    assert (len(exported.graphs), exported.on_cpu) == (1, [])
    with exported.load() as loaded, torch.no_grad():
        for call in (inputs, *then):
            results = pytree.tree_leaves(loaded(*call)), pytree.tree_leaves(model(*call))
            for found, expected in zip(*results, strict=True):
                assert not expected.isnan().any()
                assert_matches(found, expected, tolerance)


def test_tanh_does_not_overflow():
    x = torch.tensor([-100, -20, -13.5, 0, 20, 100])
    check(lambda x: (x.tanh(), F.gelu(x, approximate="tanh")), x)


def test_softmax_starts_from_the_right_identity():
    check(lambda x: x.softmax(-1), torch.empty(2, 12).uniform_(-200, -150))


def test_powers_of_negative_bases():
    check(lambda x: (x**2, x**3, x**0), torch.tensor([-3, -0.5, 0, 2]))


def test_squares_in_a_written_out_norm_do_not_overflow_half():
    def norm(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    check(Wrap(norm, weight=torch.rand(64)), torch.full((1, 4, 64), 300.0), **HALF)


def test_infinite_scalars_survive_the_file():
    def attend(x, mask):
        scores = x.masked_fill(mask, -math.inf)
        return scores, scores.softmax(-1)

    check(attend, torch.randn(5, 5), torch.ones(5, 5, dtype=torch.bool).triu(1))


def test_a_constant_beyond_half_times_zero_is_not_nan():
    mask = torch.ones(5, 5).triu(1)
    check(lambda x, mask: (x + mask * -1e5).softmax(-1), torch.randn(5, 5), mask, **HALF)


def test_timestep_angles_are_not_rounded_to_half():
    model = Wrap(lambda self, t: torch.sin(t * self.freqs), freqs=torch.logspace(0, -4, 32))
    check(model, torch.tensor([999]), **HALF)


def test_rotary_angles_are_not_rounded_to_half():
    def rotate(self, x, positions):
        angles = (self.freqs[:, None] @ positions[None].float()).T
        angles = torch.cat([angles, angles], -1)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    model = Wrap(rotate, freqs=torch.logspace(0, -4, 32))
    check(model, torch.randn(2, 64), torch.tensor([2046, 2047]), **HALF)


def test_floats_and_integers_promote():
    check(torch.floor_divide, torch.tensor([-7.0, -1, 0, 7]), torch.tensor([2]))


def test_int64_is_not_narrowed(level):
    check(lambda x: x + 1, torch.tensor([-1, 2**24 + 1, 2**31, 2**40]))


def test_rows_past_a_texture_limit_are_found():
    check(nn.Embedding(30522, 8), torch.tensor([16383, 16384, 30521]), tolerance=0)


def test_a_type_that_is_accepted_has_a_shader(level):
    check(lambda *parts: torch.cat(parts), *(torch.rand(size) < 0.5 for size in (3, 1, 6)))


def test_an_argument_form_that_is_accepted_runs():
    check(lambda x: F.layer_norm(x, (8,)), torch.randn(3, 8))


def test_rank_zero():
    check(lambda x: x.amax() - x.amin(), torch.randn(3, 5))


def test_push_constants_follow_a_resize():
    model = Wrap(lambda self, ids: self.table(ids).mean(1), table=nn.Embedding(100, 8))
    first, *others = [(torch.randint(100, (1, length)),) for length in (256, 7, 100, 7)]
    check(model, *first, then=others, dynamic_shapes=[({1: Dim("length", min=1, max=256)},)])


def test_a_shared_constant_outlives_its_first_user():
    embedding, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    head.weight = embedding.weight
    check(nn.Sequential(embedding, head), torch.tensor([1, 49]), then=[(torch.tensor([7, 0]),)])


def test_mutable_state_lasts():
    model = Wrap(lambda self, x: self.total.add_(x) * 2, total=torch.zeros(4))
    check(model, torch.randn(4), then=[(torch.randn(4),), (torch.randn(4),)])


def test_more_rows_than_workgroups_on_an_axis(level):
    check(lambda x: x.softmax(-1), torch.randn(70_000, 4))

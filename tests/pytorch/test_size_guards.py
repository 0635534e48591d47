import gc
import io
import random
from itertools import product

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from exporting import Exported, Wrap, assert_matches, export
from torch import nn, ones, randn
from torch.export import Dim

import vkdelegate
from vkdelegate import ExportError, InputError
from vkdelegate.pytorch.compat import less_overhead

AUTO = {0: Dim.AUTO}


def trace(function, *inputs, **options):
    shapes = (tuple(AUTO if torch.is_tensor(x) else Dim.DYNAMIC for x in inputs),)
    return torch.export.export(Wrap(function), inputs, dynamic_shapes=shapes, **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def by_to_edge(program, **options):
    edge = to_edge(program).to_backend(vkdelegate.VulkanPartitioner(**options))
    return edge.to_executorch().buffer


def by_transform_and_lower(program, **options):
    partitioner = [vkdelegate.VulkanPartitioner(**options)]
    return to_edge_transform_and_lower(program, partitioner=partitioner).to_executorch().buffer


def refusal(exported, *inputs):
    with exported.load() as loaded, pytest.raises(InputError) as caught:
        loaded(*inputs)
    return str(caught.value)


def by_parity(self, x, y):
    return x * 2 if (x.shape[0] + y.shape[0]) % 2 == 0 else x + 100


@pytest.mark.parametrize("route", [vkdelegate.export, by_to_edge, by_transform_and_lower])
@pytest.mark.parametrize("saved", [False, True])
def test_every_route_keeps_a_guard_even_on_an_input_that_no_call_reads(route, saved):
    with less_overhead():
        program = trace(by_parity, ones(4), ones(6))
        program = reloaded(program) if saved else program
        exported = Exported(route(program))
    assert_matches(exported, Wrap(by_parity), (randn(5), randn(3)), (randn(1), randn(1)))
    assert "(inputs_0.shape[0] + inputs_1.shape[0]) % 2 == 0" in refusal(exported, ones(5), ones(6))


def test_saved_guards_are_understood_however_torch_spells_the_inputs():
    class Model(nn.Module):
        def forward(self, pair, count, *, mask):
            is_plain = pair["a"].shape[0] % count == 0 and mask.shape[0] != 5
            return pair["a"] * count if is_plain else mask

    shapes = {"pair": {"a": AUTO}, "count": Dim.DYNAMIC, "mask": AUTO}
    for strict in (False, True):
        program = torch.export.export(
            Model(), ({"a": ones(6)}, 3), {"mask": ones(4)}, dynamic_shapes=shapes, strict=strict
        )
        with vkdelegate.load(vkdelegate.export(reloaded(program))) as loaded:
            assert loaded({"a": ones(4)}, 2, mask=ones(7)).tolist() == [2] * 4
            with pytest.raises(InputError, match=r"pair_a.shape\[0\] % count == 0"):
                loaded({"a": ones(4)}, 3, mask=ones(7))
            with pytest.raises(InputError, match=r"mask.shape\[0\] != 5"):
                loaded({"a": ones(4)}, 2, mask=ones(5))


def test_to_edge_refuses_a_loaded_program_whose_guards_are_gone():
    edge = to_edge(reloaded(trace(by_parity, ones(4), ones(6))))
    gc.collect()
    with pytest.raises(ExportError, match="dropped the conditions"):
        edge.to_backend(vkdelegate.VulkanPartitioner())


def test_a_guard_of_an_operator_and_a_check_of_the_model_are_stated():
    def function(self, x):
        torch._check(x.shape[0] % 2 == 0)
        return torch.cat([part.softmax(-1) for part in x.split(4, 1)], 1)

    model = Wrap(function)
    exported = export(model, randn(4, 8), dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO},),))
    assert exported.graph
    assert_matches(exported, model, (randn(2, 7),))
    assert "// 4 == 2" in refusal(exported, ones(4, 12))
    assert "inputs_0.shape[0] % 2 == 0 (from test_size_guards.py:" in refusal(exported, ones(5, 8))


def test_an_input_whose_size_is_a_product_of_others_is_held_to_it():
    model = Wrap(lambda self, x, y: (x.flatten() * 2, y + 1) if x.numel() == y.shape[0] else y)
    shapes = (({0: Dim.AUTO, 1: Dim.AUTO}, AUTO),)
    exported = export(model, ones(2, 3), ones(6), dynamic_shapes=shapes)
    assert_matches(exported, model, (randn(4, 2), randn(8)))
    assert "inputs_1.shape[0] == " in refusal(exported, ones(4, 2), ones(6))


@pytest.mark.parametrize(
    ("route", "options"),
    [(vkdelegate.export, {"allow": []}), (vkdelegate.export, {}), (by_to_edge, {})],
)
def test_guards_hold_when_their_input_only_feeds_the_cpu(route, options):
    def function(self, x, y):
        return (x.sin().double().float() + 1, y * 2) if y.shape[0] % 3 == 0 else (x, y)

    with pytest.warns() if route is vkdelegate.export and not options else less_overhead():
        exported = Exported(
            route(trace(function, ones(4), ones(6).double()), float64="cpu", **options)
        )
    assert len(exported.graphs) == (0 if options else 2)
    assert_matches(exported, Wrap(function), (randn(3), randn(3).double()))
    assert "inputs_1.shape[0] % 3 == 0" in refusal(exported, ones(4), ones(4).double())


def test_executorchs_routes_warn_where_no_delegate_can_hold_a_guard():
    with pytest.warns(UserWarning, match="nothing checks that .* % 2 == 0"):
        by_to_edge(trace(by_parity, ones(4), ones(6)), allow=[])


@pytest.mark.parametrize("strict", [False, True])
def test_size_one_is_refused_only_where_the_model_treats_it_differently(strict):
    def function(self, x):
        self.calls.add_(1)
        y = x.softmax(1) if x.shape[1] > 1 else torch.ones_like(x)
        return y + 5 if x.shape[0] == 1 else y

    model = Wrap(function, calls=torch.zeros(1))
    shapes = (({0: Dim("batch", min=1, max=8), 1: Dim.AUTO},),)
    exported = export(model, torch.zeros(3, 4), dynamic_shapes=shapes, strict=strict)
    assert model.calls.item() == 0
    assert_matches(exported, model, (randn(2, 1),))
    assert "inputs_0.shape[0] != 1" in refusal(exported, ones(1, 4))


@pytest.mark.parametrize(
    ("function", "works"),
    [
        (lambda x: x[:2].sum(0), True),
        (lambda x: x[:2].sum(0) / x[:2].shape[0], False),
        (lambda x: y if (y := x.sum(1).squeeze()).dim() else y[None], False),
    ],
)
def test_a_shape_that_the_trace_got_wrong_at_size_one_matters_only_if_it_was_read(function, works):
    model = Wrap(lambda self, x: function(x))
    exported = export(model, randn(4, 3), dynamic_shapes=((AUTO,),))
    assert_matches(exported, model, *((randn(n, 3),) for n in (2, 1)[: 1 + works]))
    assert works or "inputs_0.shape[0] != 1" in refusal(exported, ones(1, 3))


def test_branches_for_an_empty_input_or_a_negative_number_are_not_forgotten():
    def function(self, x, count):
        return x.sum(0) * count if x.shape[0] > 0 and count >= 0 else x.new_ones(3)

    model, shapes = Wrap(function), (({0: Dim("rows")}, Dim.DYNAMIC),)
    exported = export(model, randn(4, 3), 2, dynamic_shapes=shapes)
    assert_matches(exported, model, (randn(1, 3), 0))
    assert "inputs_0.shape[0] >= 1" in refusal(exported, ones(0, 3), 2)
    assert "inputs_1 >= 0" in refusal(exported, ones(2, 3), -1)


def test_guards_that_only_concern_torchs_layouts_refuse_nothing():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.Flatten(2), nn.Softmax(-1))
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    exported = export(model, randn(2, 2, 8, 6), dynamic_shapes=shapes)
    assert_matches(exported, model, (randn(1, 2, 2, 2),), (randn(3, 2, 2, 5),))


@pytest.mark.parametrize(
    ("after", "works"),
    [
        (lambda y: y, True),
        (lambda y: y.sigmoid().softmax(-1) * 2, True),
        (lambda y: y.reshape(-1, 3).sum(0), True),
        (lambda y: y.transpose(0, -1), False),
    ],
)
def test_a_squeeze_at_batch_one_gives_pytorchs_shape_or_says_why_not(after, works):
    model = Wrap(lambda self, x: after(self.head(x).squeeze()), head=nn.Linear(4, 3))
    exported = export(model, randn(3, 1, 4), dynamic_shapes=(({0: Dim("n", min=1, max=8)},),))
    assert_matches(exported, model, *((randn(n, 1, 4),) for n in (2, 1)[: 1 + works]))
    if not works:
        assert "inputs_0.shape[0] != 1 (from a squeeze" in refusal(exported, ones(1, 1, 4))


def random_step(rng):
    k = rng.randint(2, 4)
    ask = rng.choice(
        [
            lambda n, m: n % k == 0,
            lambda n, m: n == 1,
            lambda n, m: m > 1,
            lambda n, m: n > m,
            lambda n, m: n * m < 10 * k,
            lambda n, m: (m + 1) // 2 == k,
            lambda n, m: m / n > 0.4 * k,
        ]
    )
    moves = [
        lambda x: x * k,
        lambda x: x.cumsum(0),
        lambda x: x.t().flip(0),
        lambda x: torch.cat([x, x[:, :1]], 1),
        lambda x: x[:, :7] + 1,
        lambda x: x[::2] - 1,
        lambda x: torch.cat([part.softmax(1) for part in x.split(k + 2, 1)], 1),
        lambda x: nn.functional.pad(x, (0, -x.shape[1] % k)),
    ]
    one, other = rng.sample(moves, 2)
    return lambda x: one(x) if ask(*x.shape) else other(x)


@pytest.mark.parametrize("seed", range(4))
def test_at_every_size_the_answer_is_eagers_or_a_refusal(seed):
    rng = random.Random(seed)
    first, second = random_step(rng), random_step(rng)
    model, example = Wrap(lambda self, x: second(first(x))), randn(rng.sample(range(5, 9), 2))
    answered = []
    with export(model, example, dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO},),)).load() as loaded:
        for shape in product((1, 2, 5, 6, 7, 8, 12), repeat=2):
            try:
                found = loaded(x := randn(shape))
            except InputError:
                continue
            torch.testing.assert_close(found, model(x), atol=1e-4, rtol=1e-4)
            answered.append(shape)
    assert tuple(example.shape) in answered
    assert len(answered) > 1

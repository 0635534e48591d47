"""Models whose sizes depend on data export whole, and give results of the true size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export, lower, phases_of
from torch import nn, randint, randn, tensor
from torch.export import Dim

import vkdelegate
from vkdelegate import ExportError, InputError
from vkdelegate.cli import main

X = randn(6, 4, generator=torch.Generator().manual_seed(0))
COUNTS = [1, 2, 0, 1, 3, 0], [0] * 6, [0, 0, 0, 2, 0, 0], [3, 1, 1, 2, 2, 3]
CALLS = [(X, tensor(each)) for each in COUNTS]


def plain(function):
    return Wrap(lambda self, *inputs: function(*inputs))


def runs_whole(model, calls, phases, monkeypatch, **options):
    exported = export(model, *calls[0], **options)
    assert exported.graph
    assert_matches(exported, model, *calls)
    assert phases_of(exported, *calls[0]) == phases
    monkeypatch.setenv("VKDELEGATE_FEATURES", "baseline")
    assert_matches(exported, model, calls[0])
    return exported


def test_masked_updates_have_a_fixed_shape(monkeypatch):
    def function(self, points, labels):
        marked = points.sin()
        marked[labels == 1] += self.table.weight[1]
        marked[labels > 1, 1] = points[labels > 1, 0]
        (chosen,) = torch.where(labels == 3)
        return marked.index_add(0, chosen, points[chosen])

    runs_whole(Wrap(function, table=nn.Embedding(2, 4)), CALLS, 1, monkeypatch)


def test_confident_boxes(monkeypatch):
    def function(self, image):
        rows = self.head(image)[0].flatten(1).T
        rows = rows[rows[:, 4].sigmoid() > 0.6]
        rows[:, :2] -= rows[:, 2:4] / 2
        return rows[rows[:, 4].argsort(descending=True)], rows.T, rows.shape[0]

    model = Wrap(function, head=nn.Conv2d(3, 5, 4, 4))
    calls = [(randn(1, 3, 32, 32) * scale,) for scale in (1, 0, 2)]
    with runs_whole(model, calls, 1, monkeypatch).load() as loaded:
        for (image,) in calls:
            rows, columns, count = loaded(loaded.to_device(image))
            assert (rows.shape, columns.shape) == ((count, 5), (5, count))
            np.testing.assert_array_equal(columns.numpy(), loaded(image)[1])


def speak(self, phonemes, speed):
    hidden = self.table(phonemes)
    frames = (hidden[:, 0].sigmoid() * speed).round().long()
    total = frames.sum().item()
    torch._check(total >= 1)
    torch._check(total <= 64)
    return self.decode(hidden.repeat_interleave(frames, 0, output_size=total).T[None]).tanh()


def test_frames_from_durations(monkeypatch):
    parts = {"table": nn.Embedding(30, 8), "decode": nn.ConvTranspose1d(8, 3, 4, 2, 1)}
    model = Wrap(speak, **parts)
    calls = [(randint(30, (7,)), tensor(speed)) for speed in (6.0, 3.0, 9.0)]
    with runs_whole(model, calls, 1, monkeypatch).load() as loaded:
        for speed, problem in ((500.0, "<= 64"), (0.0, ">= 1")):
            with pytest.raises(InputError, match=problem):
                loaded(calls[0][0], tensor(speed))
        torch.testing.assert_close(loaded(*calls[0]), model(*calls[0]))


def test_an_item_as_a_place_or_a_bounded_size(monkeypatch):
    def function(x, counts):
        at, size = counts[0].item(), (counts > 0).sum().item()
        torch._check(size >= 0)
        torch._check(size <= 6)
        made = torch.arange(size), x[:1].expand(size, 4), x.topk(size, 0).values
        return x[at], x[:at], x[at : at + 2], made, x / (x.max().item() + 1), size, x[0, 0].item()

    runs_whole(plain(function), CALLS, 1, monkeypatch)


def test_rows_that_are_padded_to_a_fixed_shape(monkeypatch):
    def function(x, counts):
        rows, table = x[counts > 0][:4], x.new_zeros(5, 4)
        table[: rows.shape[0]] = rows
        table[counts[0].item()] = 7
        padded = F.pad(rows, (0, 0, 0, 4 - rows.shape[0])).view(8, 2)
        return table, padded, torch.cat([rows, x[rows.shape[0] :]]).roll(1, 0)

    runs_whole(plain(function), CALLS, 1, monkeypatch)


def test_what_needs_the_host_runs_in_phases(tmp_path, capsys):
    def function(self, x, counts):
        self.calls += 1
        rows = self.norm(x.repeat_interleave(counts + 1, 0))  # torch asks whether this is empty
        self.total += rows.sum(0)
        others = counts.bincount(x[:, 0]), F.one_hot(counts), self.total.sum().item() / 3
        return rows[rows[:, 0] > 0].roll(1, 0) * self.calls, others

    state = {"calls": torch.zeros(1), "total": torch.zeros(4)}
    model = Wrap(function, norm=nn.BatchNorm1d(4), **state).eval()
    exported = export(model, *CALLS[0])
    assert exported.graph
    assert_matches(exported, model, *CALLS, CALLS[0])
    assert phases_of(exported, *CALLS[0]) == 3
    (tmp_path / "model.pte").write_bytes(exported.data)
    assert main(["inspect", str(tmp_path / "model.pte")]) == 0
    assert "float32[?, 4]" in capsys.readouterr().out


def test_draws_of_a_bounded_size_need_no_host(monkeypatch):
    def function(x, counts):
        rows = x[counts > 0]
        size, weights = rows.shape[0], rows[:, 0].abs()
        picks = torch.multinomial(weights, 3), torch.multinomial(weights, 99, replacement=True)
        return torch.randperm(size), *picks, torch.randint(5, 7, (size, 9))

    monkeypatch.setenv("VKDELEGATE_SEED", "0")
    exported = export(plain(function), *CALLS[0])
    assert phases_of(exported, *CALLS[0]) == 1
    with exported.load() as loaded:
        orders, distinct, many, integers = zip(*(loaded(*CALLS[0]) for _ in range(40)))
        assert {tuple(sorted(each.tolist())) for each in orders} == {(0, 1, 2, 3)}
        assert len({tuple(each.tolist()) for each in orders}) > 12
        assert all(len(each.unique()) == 3 for each in distinct)
        assert torch.cat(distinct).unique().tolist() == [0, 1, 2, 3]
        weights, shares = X[CALLS[0][1] > 0, 0].abs(), torch.cat(many).bincount() / (40 * 99)
        torch.testing.assert_close(shares, weights / weights.sum(), atol=0.04, rtol=0)
        assert integers[0].shape == (4, 9)
        assert integers[0].unique().tolist() == [5, 6]
        with pytest.raises(InputError, match=r"more categories|condition"):
            loaded(*CALLS[2])


@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_torchs_functions_hold_at_the_sizes_that_they_treat_apart():
    def function(x, counts):
        rows = x[counts > 0]
        return torch.isin(x[:, 0], rows, invert=True), rows[:, :3].cross(rows[:, 1:])

    expected = [function(*call) for call in CALLS[:2]]
    with export(plain(function), *CALLS[0]).load() as loaded:
        torch.testing.assert_close([loaded(*call) for call in CALLS[:2]], expected)
        with pytest.raises(InputError, match="3"):
            loaded(X, tensor([1, 1, 1, 0, 0, 0]))


def test_a_view_may_trade_two_sizes():
    def function(x, counts):
        products = x[counts > 0] @ x[counts > 1].T
        return products.view(products.shape[::-1]), x.T[:, counts > 0] * 2

    assert_matches(export(plain(function), *CALLS[0]), plain(function), CALLS[0])


def test_functions_that_torch_traces_only_at_a_fixed_size():
    def function(x, counts):
        size, length = counts.sum().item(), x.shape[0]
        torch._check(size >= 1)
        windows = torch.hamming_window(size, False), torch.blackman_window(length)
        ramps = torch.linspace(-1, length, size), torch.logspace(0, 1, length, 2)
        return *windows, *ramps, F.max_pool1d(x.T, 2), x.clone().fill_diagonal_(7, wrap=True)

    rows = {0: Dim.DYNAMIC}
    exported = export(plain(function), *CALLS[0], dynamic_shapes=((rows, rows),))
    assert_matches(exported, plain(function), CALLS[0], (X[:4], tensor([1, 0, 0, 0])))


def test_dynamic_inputs_and_half_precision():
    """What the mask leaves out is far beyond a half."""

    def function(self, x):
        return self.linear(x[x[:, 0] < 9]).exp()

    model = Wrap(function, linear=nn.Linear(4, 8))
    shapes = (({0: Dim("n", max=64)},),)
    exported = export(model, X, dynamic_shapes=shapes, precision="fp16")
    loud = torch.cat([X, torch.full((3, 4), 6e4)])
    assert_matches(exported, model, (X,), (loud,), (loud[-1:],), tolerance=1e-2)


def test_a_squeeze_drops_a_count_of_one_unless_a_later_call_minds():
    model = plain(lambda x, counts: x[counts.nonzero().squeeze()] * 2)
    assert_matches(export(model, *CALLS[0]), model, *CALLS)
    model = plain(lambda x, counts: x[counts > 0].squeeze().flip(0))
    with export(model, *CALLS[0]).load() as loaded:
        torch.testing.assert_close(loaded(*CALLS[0]), model(*CALLS[0]))
        with pytest.raises(InputError, match="squeeze met a size of 1"):
            loaded(*CALLS[2])


def test_a_branch_that_is_not_taken_leaves_no_trace():
    def few(x, mask):
        return x[mask][0] * 2

    def function(x, counts):
        before = x[mask := counts > 0]
        first = torch.cond(mask.sum() == 1, few, lambda x, mask: x.sum(0), (x, mask))
        return first, before + x[mask]

    assert_matches(export(plain(function), *CALLS[0]), plain(function), *CALLS)


def test_a_branch_cannot_assume_that_its_rows_exist():
    def function(x, counts):
        rows = x[counts > 0]
        return torch.cond(rows.shape[0] > 0, lambda y: y.amax(0), lambda y: y.sum(0), (rows,))

    with pytest.raises(ExportError, match="Give the body the mask"):
        export(plain(function), *CALLS[0])


@pytest.mark.parametrize(
    "question",
    [
        lambda x: x.any(),
        lambda x: x[0, 0].byte(),
        lambda x: 1 in x,
        lambda x: x[x > 0].numel(),
        lambda x: x[x > 0].is_same_size(x[x > 1]),
    ],
)
def test_no_question_that_the_model_asks_of_data_is_guessed(question):
    with pytest.raises(ExportError, match=r"torch\.cond"):
        export(plain(lambda x: x if question(x) else -x), X)


def test_checks_on_data_are_enforced():
    def function(x, counts):
        torch._check(counts.max().item() < 4)
        torch._check(x.min().item() > -9.5)
        return x[counts > 0].amax(0), x[counts[1].item()]

    with export(plain(function), *CALLS[0]).load() as loaded:
        for x, counts, problem in (
            (X, CALLS[0][1] * 2, r"< 4|<= 3"),
            (X - 20, CALLS[0][1], "9.5"),
            (X, CALLS[1][1], "no extreme|condition"),
            (X, tensor([1, -7, 0, 0, 0, 0]), "out of range|condition"),
        ):
            with pytest.raises(InputError, match=problem):
                loaded(x, counts)


def test_beside_the_cpu_and_through_executorchs_own_functions():
    model = plain(lambda x, counts: (x[counts > 0].cos() * 2, x.sin()))
    for exported in (export(model, *CALLS[0], block=["cos"]), lower(model, *CALLS[0])):
        assert "aten.index.Tensor" in exported.ops
        assert_matches(exported, model, *CALLS)


def test_native_says_what_would_need_the_host():
    model = plain(lambda x, counts: x[counts > 0].roll(1, 0))
    with pytest.raises(ExportError, match=r"in mid-call: aten.roll at .* depends on data"):
        vkdelegate.export(model, CALLS[0], native=["baseline"])

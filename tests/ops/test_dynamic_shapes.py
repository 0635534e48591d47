"""Every family of operators, through one loaded model, at sizes in no order."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, export
from harness import assert_matches, rand
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from vkdelegate import InputError
from vkdelegate.ops import OPERATORS

EXAMPLE = (2, 6)
SIZES = [(3, 70), (1, 1), (3, 70)]
BOUNDS = {0: Dim("batch", min=1, max=3), 1: Dim("length", min=1, max=70)}
# torch cannot prove that a strided length exceeds 1, so it refuses a named range for these.
STRIDED = ("convolution", "pooling", "views")
INFERRED = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def image(x):
    return x.transpose(1, 2)[..., None] * torch.arange(1, 4)


# Each takes `x`, floats of [batch, length, 4], and `ids`, integers below 10 of [batch, length].
FAMILIES = {
    "activations": lambda self, x, ids: (F.gelu(x), F.glu(x)),
    "arithmetic": lambda self, x, ids: (x[:, :1] * x - ids[..., None], ids // 3),
    "attention": lambda self, x, ids: (
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, (ids > 2)[:, None]),
    ),
    "bags": lambda self, x, ids: F.embedding_bag(ids, self.table),
    "convolution": lambda self, x, ids: (
        F.conv1d(x.mT, self.kernel, stride=2, padding=1),
        F.conv1d(x.mT, self.kernel[:, :1], padding=1, groups=4),
        F.conv_transpose1d(x.mT, self.kernel, stride=2),
    ),
    "creation": lambda self, x, ids: (torch.arange(ids.shape[1]), x.new_ones(ids.shape), x.half()),
    "distances": lambda self, x, ids: torch.cdist(x, x * 2, p=1),
    "indexing": lambda self, x, ids: (self.table[ids], ids.gather(1, ids % ids.shape[1])),
    "logic": lambda self, x, ids: (torch.where((ids > 4)[..., None], x, 0.5), (ids & 1) == 0),
    "matmul": lambda self, x, ids: (F.linear(x, self.table), x @ x.mT, x.mT @ x),
    "normalization": lambda self, x, ids: (
        x.softmax(1),
        F.layer_norm(x, (4,)),
        F.group_norm(x.mT, 1),
    ),
    "padding": lambda self, x, ids: (F.pad(x, (0, 0, 2, 1)), F.pad(x.mT, (2, 1), "replicate")),
    "patches": lambda self, x, ids: F.unfold(image(x), 3, padding=1),
    "pooling": lambda self, x, ids: (
        F.max_pool2d(image(x), 3, 2, 1),
        F.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool1d(x.mT, 3),
    ),
    "rearrangement": lambda self, x, ids: (torch.cat([x, -x], 1).flip(1), ids.roll(2, 1).tril()),
    "recurrent": lambda self, x, ids: self.gru(x.sum(1)[..., None]),
    "reductions": lambda self, x, ids: (x.mean(1), x.argmax(1), x.var((1, 2)), ids.sum()),
    "resizing": lambda self, x, ids: (
        F.interpolate(x.mT, scale_factor=2),
        F.interpolate(x.mT, 5, mode="linear"),
    ),
    "sampling": lambda self, x, ids: F.grid_sample(image(x), x[:, :, None, :2], align_corners=True),
    "scans": lambda self, x, ids: (x.cumsum(1), ids.cumsum(0), x.logcumsumexp(1)),
    "scattering": lambda self, x, ids: (
        ids.scatter_add(1, ids % ids.shape[1], ids),
        x.index_fill(1, ids[0] % ids.shape[1], 7),
    ),
    "searching": lambda self, x, ids: torch.searchsorted(ids.cumsum(1), ids * 3),
    "sizes": lambda self, x, ids: (
        x * ids.shape[1] ** -0.5 + ids.numel(),
        ids + (ids.shape[1] + 1) // 2 * 2**33,
        x.new_full((2,), ids.shape[0] / ids.shape[1]),
        ids.shape[0] * ids.shape[1],
    ),
    "sorting": lambda self, x, ids: (*x.sort(1), *x.topk(2)),
    "special": lambda self, x, ids: ids.lgamma(),
    "unary": lambda self, x, ids: x.exp().sqrt().sin(),
    "views": lambda self, x, ids: (x.mT.flatten(1), x[:, -1], x[:, ::2], ids[:1].expand_as(ids)),
}


def inputs(batch, length):
    return rand(batch, length, 4), torch.randint(10, (batch, length))


def model_of(function):
    gru = nn.GRU(1, 3, batch_first=True)
    return Wrap(function, table=rand(10, 4), kernel=rand(4, 4, 3), gru=gru)


def export_dynamic(model, bounds=BOUNDS):
    return export(model, *inputs(*EXAMPLE), dynamic_shapes=[(bounds, bounds)])


def assert_serves(loaded, model, sizes):
    for size in sizes:
        given = inputs(*size)
        with torch.no_grad():
            results = pytree.tree_leaves(loaded(*given)), pytree.tree_leaves(model(*given))
        for found, expected in zip(*results, strict=True):
            assert_matches(torch.as_tensor(found), torch.as_tensor(expected))


@pytest.mark.parametrize("family", FAMILIES)
def test_one_export_serves_every_size(family):
    model = model_of(FAMILIES[family])
    exported = export_dynamic(model, INFERRED if family in STRIDED else BOUNDS)
    assert family in {OPERATORS[node.op].family for node in exported.graph.nodes}
    with exported.load() as loaded:
        assert_serves(loaded, model, SIZES)


def test_a_size_outside_the_bounds_is_an_error_that_does_no_harm():
    model = model_of(FAMILIES["arithmetic"])
    with export_dynamic(model).load() as loaded:
        for size in ((4, 5), (2, 71), (2, 0)):
            with pytest.raises(InputError, match=r"must be float32\[1\.\.3, 1\.\.70, 4\]"):
                loaded(*inputs(*size))
        with pytest.raises(InputError, match=r"Dimension 1 must be . to agree"):
            loaded(inputs(2, 5)[0], inputs(2, 6)[1])
        assert_serves(loaded, model, [EXAMPLE])

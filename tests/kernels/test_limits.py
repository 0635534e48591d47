"""Work that exceeds a device's limits is cut up. The limits are shrunk so that it stays small."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand, record, to_array
from torch import nn

LARGER_THAN_A_BINDING = {
    "element-wise": lambda: (lambda x, y: (x.t() + y).relu(), rand(70, 60), rand(70)),
    "narrow output": lambda: (lambda x: x > 0, rand(9001)),
    "product": lambda: (torch.matmul, rand(2, 50, 64), rand(64, 72)),
    "matrix by vector": lambda: (nn.Linear(64, 100), rand(1, 64)),
    "convolution": lambda: (nn.Conv2d(8, 8, 3, 2, 1), rand(2, 8, 33, 12)),
    "transposed convolution": lambda: (nn.ConvTranspose2d(4, 4, 3, 2, 1), rand(1, 4, 40, 8)),
    "many filters": lambda: (nn.Conv2d(8, 40, 3), rand(1, 8, 4, 4)),
    "depthwise": lambda: (nn.Conv2d(8, 8, 3, 1, 1, groups=8), rand(1, 8, 40, 8)),
    "embedding": lambda: (nn.Embedding(500, 8), torch.tensor([0, 249, 250, 499, 124])),
    "rows": lambda: (lambda x: (x.softmax(1), x.argmax(1)), rand(50, 100)),
    "one row": lambda: (
        lambda x: (x.softmax(0), x.log_softmax(0), F.layer_norm(x, x.shape)),
        rand(3000),
    ),
    "whole reduction": lambda: (lambda x: (x.amax(), x.argmax(), x.sum(0)), rand(50, 100)),
    "attention": lambda: (F.scaled_dot_product_attention, *[rand(1, 6, 30, 16) for _ in range(3)]),
}


@pytest.mark.parametrize("case", LARGER_THAN_A_BINDING)
def test_tensors_larger_than_a_binding(restrict, case):
    restrict(max_binding_bytes=8192)
    function, *inputs = LARGER_THAN_A_BINDING[case]()
    check(function, *inputs)
    graph = record(function, inputs).compute_graph([to_array(each) for each in inputs])
    assert max(storage.byte_size for storage in graph.storages) > 8192
    assert max(each.end - each.start for node in graph.nodes for each in node.bindings) <= 8192


def test_more_workgroups_than_one_axis_holds(restrict):
    restrict(max_groups=11)
    check(
        lambda x, w: ((x @ w).softmax(1), x.t().contiguous(), x.sum(1)),
        rand(1000, 20),
        rand(20, 12),
    )


def test_more_operands_than_bindings(baseline):
    inputs = [rand(3, 4) for _ in range(7)]
    assert (
        len(
            check(
                lambda *xs: torch.where(xs[0] > xs[1], xs[2] * xs[3], xs[4] + xs[5]) - xs[6],
                *inputs,
            )
        )
        > 1
    )


def test_more_strides_than_push_constants(baseline):
    shape = (2, 3, 2, 3, 2, 3, 2, 3)
    orders = [(2, 1, 0, 5, 6, 3, 4, 7), (6, 7, 4, 5, 2, 3, 0, 1), (4, 3, 6, 1, 0, 7, 2, 5)]
    check(
        lambda x: sum(x.permute(order) * (2 + at) for at, order in enumerate(orders)), rand(*shape)
    )

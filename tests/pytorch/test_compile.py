"""`torch.compile(backend="vkdelegate")` means what eager means."""

import copy
import gc
import weakref
from itertools import combinations

import pytest
import torch
from exporting import Exported, Wrap
from torch import nn, randn
from torch.nn import functional as F
from torch.testing import assert_close

import vkdelegate
from vkdelegate.pytorch import compile as compiling
from vkdelegate.pytorch.dynamo import weights
from vkdelegate.vk.device import open_device


@pytest.fixture(autouse=True)
def exports(monkeypatch):
    """The operators of each export, which must all be on the GPU."""
    made = []

    def export(*args, **options):
        data = vkdelegate.export(*args, **options)
        made.append([node.op for node in Exported(data).graph.nodes])
        return data

    monkeypatch.setattr(compiling, "export", export)
    torch._dynamo.reset()
    with torch.no_grad():
        yield made


def compiled(function, dynamic=None, fullgraph=False, **options):
    return torch.compile(
        function, backend="vkdelegate", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def assert_like_eager(ours, function, make_inputs):
    """Compares the results and the inputs afterwards: values, layouts, and what shares memory."""
    found, expected = [], []
    for run, tensors in ((ours, found), (function, expected)):
        torch.manual_seed(1)
        inputs = make_inputs()
        tensors += filter(torch.is_tensor, (*run(*inputs), *inputs))

    def layouts(tensors):
        shared = [a.untyped_storage() is b.untyped_storage() for a, b in combinations(tensors, 2)]
        return [(x.stride(), x.storage_offset()) for x in tensors], shared

    assert_close(found, expected)
    assert layouts(found) == layouts(expected)


def device_mib():
    gc.collect()
    return open_device().memory.used_bytes / 2**20


def test_results_have_eagers_strides_and_aliases(exports):
    def function(x, image, state):
        y = x * 2
        y[0].add_(1)
        flat = x.t().view(-1).sin()  # a view only because x is transposed
        old = state.clone()
        state.copy_(new := state + 1)
        views = y.t(), y[1:, ::2], y[0].expand(2, -1), *y.split(2), y.view(torch.int32)
        views += y.narrow(0, 1, 2), x.t().reshape(-1), x.reshape(-1)  # the last is a copy
        return y, *views, flat, x[1], x.cos(), x.cos(), image.relu(), old, new, state[1:]

    def inputs(rows):
        image = randn(2, 3, rows, 2).contiguous(memory_format=torch.channels_last)
        return lambda: (randn(5, rows).t(), image, randn(rows + 3)[2:])

    ours = compiled(function)
    for rows in (3, 4, 4):
        assert_like_eager(ours, function, inputs(rows))
    assert len(exports) == 2


def test_layouts_and_writes_last_across_a_graph_break():
    def step(self, x):
        row, y = self.cache[1], (x * 2).t()
        torch._dynamo.graph_break()
        row.copy_(y.t().view(-1))
        return self.cache.sum(0)

    model, x = Wrap(step, cache=randn(3, 6)), randn(2, 3)
    twin = copy.deepcopy(model)
    assert_close(compiled(model)(x), twin(x))
    assert_close(model.cache, twin.cache)


def test_inputs_may_overlap_differently_in_each_call(exports):
    def function(a, b):
        a.add_(1)
        return b * 2, b[1:]

    ours = compiled(function)
    assert_like_eager(ours, function, lambda: (randn(6, 3), randn(3)))
    for row in range(6):
        assert_like_eager(ours, function, lambda row=row: (x := randn(6, 3), x[row]))
        if row == 3:
            exports.clear()
    assert_like_eager(ours, function, lambda: (randn(6, 3), randn(3)))
    assert not exports

    def through_numpy():
        x = randn(6, 3)
        return x, torch.from_numpy(x.numpy()[2])

    with pytest.warns(UserWarning, match="overlaps another"):
        assert_like_eager(ours, function, through_numpy)


def test_buffers_that_share_memory():
    def step(self, x):
        self.keys.add_(x)
        return self.both.sum(1)

    both, x = torch.zeros(4, 2), randn(4)
    ours = compiled(Wrap(step, both=both, keys=both[:, 1]))
    for count in (1, 2):
        assert_close(ours(x), count * x)
    assert_close(both[:, 1], 2 * x)


def test_what_only_the_host_can_do():
    def function(x, scale):
        y = F.dropout(x * scale) + torch.rand(3, 4)
        return y[y > 0], x.as_strided((2, 2), (1, 2), 1), y.t().as_strided((3,), (2,))

    ours = compiled(function, fullgraph=True)
    assert_like_eager(ours, function, lambda: (randn(5, 4)[2:], 0.5))


def test_one_export_serves_every_length_and_number(exports):
    def attend(self, x, scale, count):
        q = self.project(x).view(1, -1, 4, 8).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True)
        return y * scale + count, x.sum() / x.shape[0]

    model = Wrap(attend, project=nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32)))
    ours = compiled(model, dynamic=True)
    for length in (5, 2, 6, 17):
        assert_like_eager(ours, model, lambda n=length: (randn(n, 6), 1 / n, n + 20))
    assert len(exports) == 1
    assert {"aten.linear", "aten.scaled_dot_product_attention"} <= set(exports[0])


def test_torchs_own_transformer_layers_run_on_the_gpu():
    def function(self, x, padding):
        y = self.layer(x, src_key_padding_mask=padding)
        return self.layer.self_attn(y, y, y, attn_mask=torch.ones(3, 3).triu(1).bool())

    padding = torch.tensor([[False, False, True], [False, False, False]])
    model = Wrap(function, layer=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).eval()
    assert_like_eager(compiled(model), model, lambda: (randn(2, 3, 8), padding))


def test_complex_tensors_pass_through():
    def function(x):
        return x * x, x.real

    assert_like_eager(compiled(function), function, lambda: (randn(3, dtype=torch.cfloat),))


def fused_step(model):
    model.weight.grad = torch.zeros_like(model.weight)
    model.weight.grad[3, 5] = 1
    torch.optim.SGD(model.parameters(), 1.0, fused=True).step()


SILENT_CHANGES = [
    fused_step,
    lambda model: model.weight.data[3, 1].add_(1),
    lambda model: model.weight.detach().numpy()[3].fill(7),
]
VISIBLE_CHANGES = [
    lambda model: model.weight.mul_(2),
    lambda model: model.load_state_dict({"weight": randn_like(model)}),
    lambda model: model.load_state_dict({"weight": randn_like(model)}, assign=True),
    lambda model: setattr(model.weight, "data", randn_like(model)),
    lambda model: setattr(model, "weight", nn.Parameter(randn_like(model))),
]


def randn_like(model):
    return torch.randn_like(model.weight)


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_may_change_by_any_route(exports, monkeypatch, freeze):
    if freeze:
        monkeypatch.delattr(weights, "_memory")  # nothing may read the elements to compare them
    model, index = nn.Embedding(4096, 64), torch.tensor([3])  # 1 MiB
    ours, before, used, storages = compiled(model, freeze=freeze), device_mib(), [], []
    ours(index)
    for change in 2 * ([] if freeze else SILENT_CHANGES) + 2 * VISIBLE_CHANGES:
        change(model)
        assert_close(ours(index), model(index))
        used.append(open_device().memory.used_bytes / 2**20)
        storages.append(weakref.ref(model.weight.untyped_storage()))
    assert len(exports) == 2
    assert max(used) < before + 2.5  # the first weight may wait for Python's collector
    gc.collect()
    alive = {id(storage()) for storage in storages if storage() is not None}
    assert len(alive) == 1


def test_modules_that_share_a_graph_keep_their_own_weights(exports):
    layers, x = [nn.Linear(4, 4) for _ in range(4)], randn(2, 4)
    run = compiled(lambda layer, x: layer(x), freeze=True)
    for layer in 2 * layers:
        assert_close(run(layer, x), layer(x))
    assert len(exports) == 2


def test_the_weights_are_on_the_device_once(exports):
    model, before = nn.Linear(1024, 1024), device_mib()  # 4 MiB
    ours, used = compiled(model), []
    for rows in range(5, 9):
        x = randn(rows, 1024)
        assert_close(ours(x), model(x), atol=1e-4, rtol=1e-4)
        used.append(device_mib() - before)
    assert len(exports) == 2  # Dynamo's first graph is static
    assert 4 < used[1] < 6  # two graphs
    assert used[2] == used[3] < 12  # with room for the activations of more shapes


def test_the_device_is_freed_with_the_model():
    model, before = nn.Linear(512, 512), device_mib()
    compiled(model, dynamic=True)(randn(2, 512))
    assert device_mib() - before > 1
    del model
    assert device_mib() - before < 0.5


def test_state_across_a_break_is_not_exported_again(exports):
    def step(self, x):
        self.count.add_(1)
        torch._dynamo.graph_break()
        return x * self.count

    with torch.inference_mode():
        ours, x = compiled(Wrap(step, count=torch.zeros(4)), freeze=True), randn(4)
        for count in range(1, 7):
            assert_close(ours(x), x * count)
    assert len(exports) == 3


def test_options_reach_the_export(exports):
    model, x = nn.Linear(64, 8), randn(2, 64)
    result = compiled(model, precision="fp16", allow=["linear"])(x)
    assert_close(result, model(x), atol=1e-2, rtol=0)
    assert not torch.allclose(result, model(x), atol=1e-6, rtol=0)
    assert "aten.linear" in exports[0]


def test_backward_is_an_error():
    def step(self, x, total):
        total.add_(y := self.layer(x))
        return y[0], x + 1

    model, total = Wrap(step, layer=nn.Linear(3, 3)), torch.zeros(2, 3)
    with torch.enable_grad():
        row, other = compiled(model)(randn(2, 3), total)
        assert not other.requires_grad
        for result in (row.mul_(2), total):
            with pytest.raises(vkdelegate.UnsupportedError, match="for inference"):
                result.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"), [({"fast": 1}, "Unknown option 'fast'"), ({"freeze": "no"}, "True or")]
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))

"""`load` and `Model`: how arguments get in and results get out."""

import collections
import dataclasses
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from numpy.testing import assert_array_equal
from pte_files import instructions, lower, module, program, ramp

import vkdelegate
from vkdelegate import InputError, VulkanPartitioner
from vkdelegate.format.blob import BACKEND_ID
from vkdelegate.runtime import conversion

X, COUNTS = ramp(2, 3).numpy(), np.array([3, -2, 7])


def weigh(self, values, counts):
    return counts + 1, values * self.weight


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pte"
    path.write_bytes(program(module(weigh, weight=ramp(3)), ramp(2, 3), torch.tensor(COUNTS)))
    return path


@pytest.fixture(scope="module")
def model(path):
    with vkdelegate.load(path) as model:
        yield model


def assert_weighed(results, kind=np.ndarray, values=X):
    assert type(results) is tuple
    assert [type(result) for result in results] == [kind, kind]
    counts, products = (r if kind is np.ndarray else r.numpy() for r in results)
    assert_array_equal(counts, COUNTS + 1, strict=True)
    assert_array_equal(products, values * ramp(3).numpy(), strict=True)


def test_results_are_of_the_inputs_kind(model):
    assert_weighed(model(X, COUNTS))
    assert_weighed(model(torch.tensor(X, requires_grad=True), COUNTS), torch.Tensor)
    assert_weighed(model(model.to_device(X), torch.tensor(COUNTS)), vkdelegate.DeviceTensor)
    assert_weighed(model(counts=COUNTS, values=X))


def test_device_tensors_chain_and_outlive_later_calls(model, path):
    _, first = model(model.to_device(X.astype("float64")), COUNTS)
    with vkdelegate.load(path) as other:
        second = other(first, COUNTS)
    model(model.to_device(-X), COUNTS)
    assert_weighed(second, vkdelegate.DeviceTensor, first.numpy())
    assert_array_equal(first.numpy(), X * ramp(3).numpy())


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (np.asfortranarray(X), COUNTS[::-1].copy()[::-1]),
        (X.astype(">f4"), COUNTS.astype(">i8")),
        (X.astype("float64"), COUNTS.astype("int32")),
        (X.astype("float16"), COUNTS.astype(">i2")),
        (X.astype(int).tolist(), COUNTS.tolist()),
    ],
)
def test_untidy_arrays_give_the_same_results(model, values, counts):
    assert_weighed(model(values, counts))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"lacks the input 'counts'.*values: float32\[2, 3\], counts: int64\[3\]"),
        ((X, COUNTS, X), {}, "3 positional"),
        ((X, COUNTS), {"values": X}, "repeated.*'values'"),
        ((X, COUNTS), {"other": X}, "unknown.*'other'"),
        ((X.T, COUNTS), {}, r"values.*3, 2"),
        ((X[0].tolist(), COUNTS), {}, r"'values' must be float32\[2, 3\].*\[3\]"),
        ((X.astype("int32"), COUNTS), {}, "must be float32, but got int32"),
        ((X, COUNTS.astype("float32")), {}, "must be int64, but got float32"),
        ((X.astype("complex64"), COUNTS), {}, "complex64"),
        ((X.astype("float64") * 1e300, COUNTS), {}, "cannot hold"),
        ((X, np.array([1, 2, 2**63], "uint64")), {}, str(2**63)),
        ((X, [1, 2, 2.5]), {}, "2.5"),
        ((None, COUNTS), {}, "NoneType"),
        (("x.npy", COUNTS), {}, "but got str"),
        (([[1], [2, 3]], COUNTS), {}, "cannot be read as an array"),
        ((torch.empty(2, 3, device="meta"), COUNTS), {}, "cannot be read as an array"),
    ],
)
def test_bad_calls_are_explained(model, args, kwargs, message):
    with pytest.raises(InputError, match=message):
        model(*args, **kwargs)
    assert_weighed(model(X, COUNTS))


def test_device_tensors_are_never_converted(model):
    with pytest.raises(InputError, match="DeviceTensor of float16"):
        model(model.to_device(X.astype("float16")), COUNTS)
    with pytest.raises(InputError, match="not uint32"):
        model.to_device(X.astype("uint32"))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([2**31], "int32"), ([-1], "uint8"), ([2], "bool"), ([70000.0], "float16")],
)
def test_conversions_never_change_a_value_in_silence(values, dtype):
    with pytest.raises(InputError, match="cannot hold"):
        conversion.to_array(np.array(values), dtype, "It")


def test_bfloat16_rounds_as_torch_does():
    bits = np.random.default_rng(0).integers(0, 0x7F000000, 5000, dtype="uint32")
    bits[:100] = bits[:100] & 0xFFFF0000 | 0x8000  # ties
    values = np.append(bits.view("float32"), np.float32([np.inf, -np.inf, np.nan, -1.7]))
    ours = conversion.widen_bfloat16(conversion.to_array(values, "bfloat16", "It"))
    assert_array_equal(ours, torch.from_numpy(values).bfloat16().float().numpy())


def test_bfloat16_crosses_in_every_kind():
    x = ramp(4).bfloat16()
    with vkdelegate.load(program(module(lambda self, x: x + x), x)) as model:
        torch.testing.assert_close(model(x), x + x, rtol=0, atol=0)
        assert_array_equal(model(ramp(4).numpy()), 2 * ramp(4).numpy(), strict=True)
        assert_array_equal(model(model.to_device(x)).numpy(), 2 * ramp(4).numpy(), strict=True)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor
    absent: torch.Tensor | None = None


torch.export.register_dataclass(Pair, serialized_type_name="no_such_module.Pair")


def test_nested_and_keyword_structures():
    def forward(self, items, pair, times, *, extra, mode=None, flag=False):
        total = items[0] * times - items[1] + extra["bias"]
        return {"pair": Pair(pair.first - pair.second, total), 7: [total, None, 2.5, True]}

    a, b, c, d, e = (ramp(3) ** power for power in range(5))
    kwargs = {"extra": {"bias": e}, "mode": "fast", "flag": True}
    model = vkdelegate.load(program(module(forward), [a, b], Pair(c, d), 2, kwargs=kwargs))

    result = model((a, b), {"second": d, "first": c}, np.int64(2), extra={"bias": e})
    assert list(result) == ["pair", 7]
    assert result[7][1:] == [None, 2.5, True]
    assert result["pair"].absent is None
    assert result["pair"].first is result["pair"]["first"] is result["pair"][0]
    assert_array_equal(result["pair"].first, c - d)
    assert_array_equal(result[7][0], a * 2 - b + e)
    assert result[7][0].data_ptr() != result["pair"].second.data_ptr()
    assert list(pickle.loads(pickle.dumps(result["pair"]))) == ["first", "second", "absent"]

    good = {"input0": [a, b], "input1": Pair(c, d), "input2": 2, "extra": {"bias": e}}
    for change, message in [
        ({"input2": 3}, "fixed to 2 at export, but got 3"),
        ({"flag": False}, "fixed to True"),
        ({"mode": "slow"}, "does not keep strings"),
        ({"input0": [a]}, "list of 2"),
        ({"input1": Pair(c, d, e)}, "'absent'"),
        ({"extra": {"bais": e}}, "'bias'.*'bais'"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**{**good, **change})


def test_outputs_that_are_inputs_or_constants_belong_to_the_caller():
    table = ramp(1, 2, 3, 4).to(memory_format=torch.channels_last)
    eager = module(lambda self, x, y, unused: (x, y * 2, self.table), table=table)
    args = (ramp(3), ramp(3), ramp(2))
    edge = to_edge(torch.export.export(eager, args)).to_backend(VulkanPartitioner())
    model = vkdelegate.load(edge.to_executorch().buffer)
    for _ in range(2):
        for result, expected in zip(model(*args), [ramp(3), ramp(3) * 2, table], strict=True):
            assert_array_equal(result, expected)
            result.zero_()
    on_device = model(*map(model.to_device, args))
    assert_array_equal(on_device[2].numpy(), table)
    with pytest.raises(InputError, match=r"float32\[2\]"):
        model(ramp(3), ramp(3), ramp(5))


def test_channels_last_programs_take_any_layout():
    x = ramp(2, 3, 4, 5)
    packed = x.to(memory_format=torch.channels_last)
    model = vkdelegate.load(program(module(lambda self, x: x + self.b, b=ramp(3, 1, 1)), packed))
    for given in [x, packed, x.numpy()]:
        assert_array_equal(model(given), x + ramp(3, 1, 1))


def test_dynamic_sizes_and_scalars():
    eager = module(lambda self, x, n: (x * n, x.shape[0] * 2))
    sizes = ({0: torch.export.Dim("rows", min=1, max=8)}, torch.export.Dim.DYNAMIC)
    model = vkdelegate.load(program(eager, ramp(4, 3), 5, dynamic_shapes=sizes))
    for rows, n in [(8, 3), (1, 7), (5, 5)]:
        scaled, doubled = model(ramp(rows, 3), n)
        assert_array_equal(scaled, ramp(rows, 3) * n)
        assert (type(doubled), doubled) == (int, rows * 2)
    with pytest.raises(InputError, match=r"1\.\.8"):
        model(ramp(9, 3), 2)
    with pytest.raises(InputError, match="must be int, but got float"):
        model(ramp(2, 3), 2.5)


def test_an_input_changed_in_place_is_written_back():
    def forward(self, x, step):
        x.add_(step)
        return x * 2

    data = program(module(forward), ramp(3), ramp(3))
    assert instructions(data) == [BACKEND_ID, "aten::copy_"]
    model = vkdelegate.load(data)
    for x in [ramp(3), ramp(3).numpy(), ramp(3).double().numpy()]:
        assert_array_equal(model(x, np.ones(3, "float32")), [4, 6, 8])
        assert_array_equal(x, [2, 3, 4])
    for x in [[1, 2, 3], np.broadcast_to(np.float32(1), 3), model.to_device(ramp(3))]:
        with pytest.raises(InputError, match="changed in place"):
            model(x, ramp(3))


def accumulate(self, x):
    self.total.add_(x)
    return self.total * 2


def test_methods_share_state_until_it_is_reset():
    def export(forward):
        return torch.export.export(module(forward, total=ramp(3)), (ramp(3),))

    def drain(self, x):
        self.total.sub_(x)
        return self.total + 0

    methods = {"forward": export(accumulate), "drain": export(drain)}
    data = lower(methods, constant_methods={"limits": {"tokens": 128}}).buffer
    model, separate, ones = vkdelegate.load(data), vkdelegate.load(data), np.ones(3, "float32")
    assert set(model.methods) == {"forward", "drain", "limits"}
    assert model.method("limits")() == {"tokens": 128}
    assert_array_equal([model(ones), model(ones)], [[4, 6, 8], [6, 8, 10]])
    assert_array_equal(model.method("drain")(ones), [2, 3, 4])
    assert_array_equal(separate(ones), [4, 6, 8])
    model.reset_state()
    assert_array_equal(model(ones), [4, 6, 8])
    assert_array_equal(vkdelegate.load(data, method="drain")(ones), [0, 1, 2])
    with pytest.raises(InputError, match=r"no method 'fill'.*'drain'"):
        model.method("fill")


def test_delegates_in_a_row_with_state_between_them():
    partitioners = [VulkanPartitioner(allow=["aten.mul"]), VulkanPartitioner()]

    def forward(self, x):
        self.total.copy_(self.total * x + 1)
        return self.total * 2

    eager = module(forward, total=torch.zeros(3))
    data = program(eager, ramp(3), partitioners=partitioners)
    assert set(instructions(data)) == {BACKEND_ID, "aten::copy_"}
    assert instructions(data).count(BACKEND_ID) > 1
    model = vkdelegate.load(data)
    for _ in range(2):
        eager.total.zero_()
        for wrap in [torch.clone, model.to_device, torch.clone]:
            assert_array_equal(model(wrap(ramp(3))).numpy(), eager(ramp(3)))
        model.reset_state()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x.view(3, 2).neg().view(6).abs().view(2, 3) + x,
        lambda self, x: self.total.view(2, 3) + self.total.add_(1).view(2, 3) * x,
        lambda self, x: self.total.view(2, 3) * x + self.total.add_(1).sum(),
    ],
    ids=["activations", "updated buffer", "buffer before its update"],
)
def test_views_that_executorch_leaves_out(forward):
    eager = module(forward, total=ramp(6))
    data = program(eager, ramp(2, 3), partitioners=[VulkanPartitioner(block=["view_copy"])])
    assert set(instructions(data)) <= {BACKEND_ID, "aten::copy_"}
    assert len(instructions(data)) > 1
    model = vkdelegate.load(data)
    for wrap in [torch.clone, model.to_device, torch.clone]:
        assert_array_equal(model(wrap(ramp(2, 3))).numpy(), eager(ramp(2, 3)))


def test_weights_in_a_data_file(tmp_path):
    eager = module(lambda self, x: (x * 2, self.table), table=ramp(2, 3))
    edge = to_edge(torch.export.export(eager, (ramp(3),))).to_backend(VulkanPartitioner())
    manager = edge.to_executorch(ExecutorchBackendConfig(external_constants=True))
    path = tmp_path / "model.pte"
    path.write_bytes(manager.buffer)
    manager.write_tensor_data_to_file(str(tmp_path))
    (data,) = tmp_path.glob("*.ptd")
    with pytest.raises(vkdelegate.FormatError, match=r"Pass the \.ptd"):
        vkdelegate.load(path)
    with pytest.raises(vkdelegate.FormatError, match="not an ExecuTorch data file"):
        vkdelegate.load(path, data=path)
    shape, transposed = (np.int32([2, *sizes]).tobytes() for sizes in ((2, 3), (3, 2)))
    with pytest.raises(vkdelegate.FormatError, match="'table' has another type, shape"):
        vkdelegate.load(path, data=data.read_bytes().replace(shape, transposed))
    models = [vkdelegate.load(path, data=data), vkdelegate.load(path, data=[data.read_bytes()])]
    models.append(pickle.loads(pickle.dumps(models[0])))
    data.rename(tmp_path / "model.ptd")
    for model in [*models, vkdelegate.load(path)]:
        assert_array_equal(model(ramp(3))[1], ramp(2, 3))


def test_pickles_refer_to_the_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(vkdelegate.load(path.name))
    assert len(pickled) < 300 + len(str(path))
    monkeypatch.chdir(path.anchor)
    assert_weighed(pickle.loads(pickled)(X, COUNTS))
    assert_weighed(pickle.loads(pickle.dumps(vkdelegate.load(path.read_bytes())))(X, COUNTS))


def test_a_closed_model_says_so(path):
    with vkdelegate.load(path) as model:
        same = model.method("forward")
        results = model(X, COUNTS)
    model.close()
    gc.collect()
    assert_weighed(results)
    for use in [lambda: same(X, COUNTS), model.reset_state, lambda: model.method("forward")]:
        with pytest.raises(vkdelegate.Error, match="closed"):
            use()


def test_threads_share_a_model(model):
    def call(factor):
        values = X * factor
        assert_weighed(model(values if factor % 2 else values.tolist(), COUNTS), values=values)

    with ThreadPoolExecutor(4) as pool:
        collections.deque(pool.map(call, range(100)))

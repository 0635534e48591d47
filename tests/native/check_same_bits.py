"""libvkdelegate gives the bits that Python gives for the same target."""

import copy
import json
import os
from contextlib import contextmanager
from pathlib import Path

import encoder_decoders
import language_models
import numpy as np
import pytest
import torch
import transformers
from exporting import Wrap
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree
from vision import nms, random_boxes

import vkdelegate
from scripts import c_api
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.api.slots import parts
from vkdelegate.compiler import ladder
from vkdelegate.vk.device import open_device


@pytest.fixture(scope="module")
def library():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["VKDELEGATE_VALIDATE"] != "0":
            patch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
            patch.setenv("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "1")
        yield c_api.Library(Path(os.environ["VKDELEGATE_NATIVE"], "libvkdelegate.so"))


@pytest.fixture(autouse=True)
def clean_validation(shipped_spirv, capfd):
    """The layer prints what it finds in the library's calls."""
    yield
    assert "Validation" not in "".join(capfd.readouterr())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


class Pair:
    """One file in both runtimes."""

    def __init__(self, native, python):
        self.native, self.python = native, python

    def run(self, method, *inputs):
        """The native results, once they are known to be Python's."""
        arrays = [each.numpy() if torch.is_tensor(each) else each for each in inputs]
        found = self.native.run(method, *arrays)
        changed = copy.deepcopy(arrays)
        returned = pytree.tree_leaves(self.python.method(method)(*changed))
        expected = [np.asarray(each) for each in returned if each is not None]
        expected += [new for old, new in zip(arrays, changed) if not np.array_equal(old, new)]
        assert [(each.dtype, each.shape) for each in found] == [
            (e.dtype, e.shape) for e in expected
        ]
        assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]
        return found


@contextmanager
def both(library, path, choice, *data):
    target = ladder.rung(choice).target
    with (
        library.open(path, *data, target=target.name) as native,
        open_model(ModelFile(path), None, None, target=target) as python,
    ):
        yield Pair(native, python)


def test_the_library_describes_the_device_as_python_does(library):
    found, expected = ladder.rung(library.describe()).target, open_device().physical.target
    # conftest.py hides unified memory from Python.
    assert found.with_features(unified_memory=expected.features.unified_memory) == expected


def test_an_encoder_of_any_length(library, path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = Wrap(lambda self, *inputs: self.bert(*inputs)[0], bert=transformers.BertModel(config))

    def inputs(length):
        return torch.randint(50, (1, length)), (torch.arange(length) < 30).long()[None]

    shapes, device = (({1: Dim("length", min=1, max=40)},) * 2,), library.describe()
    options = {"dynamic_shapes": shapes, "precision": "fp16", "native": [device]}
    vkdelegate.export(model.eval(), inputs(7), path, **options)
    with both(library, path, device) as pair:
        for length in (7, 40, 7):
            pair.run("forward", *inputs(length))
        with pytest.raises(c_api.NativeError, match="out of range") as bad_index:
            pair.native.run("forward", *[np.full((1, 7), 50)] * 2)
        assert bad_index.value.status == c_api.INPUT
        pair.run("forward", *inputs(7))


def test_a_residual_network_with_external_weights(library, path):
    def block(self, x):
        x = self.stem(x)
        return self.head((x + self.body(x)).relu().mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1))
    model = Wrap(block, stem=stem, body=nn.Conv2d(8, 8, 3, padding=1), head=nn.Linear(8, 10))
    image, weights = torch.randn(1, 3, 32, 32), path.with_suffix(".ptd")
    vkdelegate.export(model.eval(), image, path, native=True, external_weights=True)
    with both(library, path, "baseline", weights) as pair:
        (logits,) = pair.run("forward", image)
    np.testing.assert_allclose(logits, model(image).detach(), atol=1e-4)


def test_folded_sizes_and_weights_in_fragment_order(library, path):
    own = ladder.rung(library.describe()).target
    target = own.with_tuning(folds_sizes=True, splits=(1,)).to_json()
    model, x = nn.Linear(256, 256), torch.randn(96, 256)
    vkdelegate.export(model, x, path, precision="fp16", native=[target])
    with both(library, path, target) as pair:
        (found,) = pair.run("forward", x)
        with Inspector(pair.python).watching() as calls:
            pair.python(x)
        kernels = [node.kernel for node in calls[0].compute_graph().nodes]
    assert any("unshared" in each for each in kernels) == bool(own.features.fragment)
    np.testing.assert_allclose(found, model(x).detach(), atol=5e-3)


def test_state_that_two_methods_share(library, path):
    def write(self, row, position):
        return self.cache.index_copy_(0, position, row) * self.count.add_(1)

    writer = Wrap(write, cache=torch.randn(4, 3), count=torch.zeros(1, dtype=torch.int64))
    reader = Wrap(lambda self: (self.cache.sum(0), self.count * 2), **dict(writer.named_buffers()))
    rows = [(torch.randn(1, 3), torch.tensor([position])) for position in (2, 0)]
    calls = {"forward": (writer, rows[0]), "read": (reader, ())}
    methods = {name: torch.export.export(*copy.deepcopy(call)) for name, call in calls.items()}
    vkdelegate.export(methods, path, native=["common"])
    with both(library, path, "common") as pair:
        for _ in range(2):
            for row in rows:
                pair.run("forward", *row)
            assert pair.run("read")[1] == 4
            pair.native.reset_state()
            pair.python.reset_state()


def test_inputs_and_outputs_keep_the_callers_order(library, path):
    def function(_, x, unread, scale, y):
        product = y * scale
        return {"twice": (product, product), "none": None, "size": x.add_(1).shape[0] * 2}

    def inputs(length, scale):
        return torch.randn(length), torch.randn(2), scale, torch.randn(3)

    options = {
        "dynamic_shapes": (({0: Dim("n", max=9)}, None, Dim.DYNAMIC, None),),
        "native_sizes": {"n": [4, 6], "inputs_2": [3, 5]},
    }
    vkdelegate.export(Wrap(function), inputs(4, 3), path, native=["baseline"], **options)
    with both(library, path, "baseline") as pair:
        assert pair.run("forward", *inputs(6, 5))[2] == 12
        with pytest.raises(c_api.NativeError, match="n = 4, 6; inputs_2 = 3, 5"):
            pair.run("forward", *inputs(5, 5))


def test_sizes_must_agree_even_where_only_the_size_is_read(library, path):
    n, model = Dim("n", min=1, max=3), Wrap(lambda _, pairs, x: x * pairs.shape[0])
    options = {"dynamic_shapes": (({0: 2 * n + 1}, {0: n}),), "native": ["baseline"]}
    vkdelegate.export(model, (torch.ones(5), torch.ones(2)), path, **options)
    with both(library, path, "baseline") as pair:
        assert pair.run("forward", torch.ones(7), torch.ones(3))[0].tolist() == [7] * 3
        for size, message in [(5, "must be 2 to agree with"), (6, "3 plus a multiple of 2")]:
            with pytest.raises(c_api.NativeError, match=message):
                pair.run("forward", torch.ones(size), torch.ones(3))


def test_a_language_model_in_int4(library, path):
    model, device = language_models.build("mistral"), library.describe()
    options = {"precision": "fp16", "quantize": "int4", "native": [device]}
    vkdelegate.export_causal_lm(model, path, context=16, **options)
    tokens, known = list(language_models.PROMPT), 0
    with both(library, path, device) as pair:
        for _ in range(4):
            for start, end in parts(known, len(tokens), None):
                (best,) = pair.run("forward", np.array([tokens[start:end]]), np.array([start]))
            pair.run("logits")
            known, tokens = len(tokens), [*tokens, best.item()]


def test_an_encoder_and_its_decoder(library, path):
    sizes = encoder_decoders.T5 | {"num_decoder_layers": 1}
    model = encoder_decoders.seeded(transformers.T5Config(**sizes), forced_eos_token_id=2)
    options = {"precision": "fp16", "native": [device := library.describe()]}
    vkdelegate.export_seq2seq_lm(model, path, context=4, source_context=20, **options)
    with both(library, path, device) as pair:
        for length in (16, 20):
            source = np.arange(length)[None]
            pair.run("encode", source, (source < length - 3).astype(np.int64))
            pair.run("expect", np.array([1, 4]))
            best = np.array([3])
            for start in range(3):
                (best,) = pair.run("forward", best[None], np.array([start]))
                pair.run("logits")
            assert best == 2


def test_a_device_takes_the_first_target_that_it_satisfies(library, path):
    beyond = json.dumps({"name": "beyond", "features": {"max_shared_bytes": 1 << 30}})
    vkdelegate.export(nn.ReLU(), torch.ones(3), path, native=[beyond, "common", "baseline"])
    with library.open(path) as model:
        assert model.target == "common"


def test_cpu_operators_are_left_to_executorch(library, path):
    model = Wrap(lambda _, x: x.exp().tanh())
    vkdelegate.export(model, torch.ones(3), path, native=["baseline"], block=["tanh"])
    with pytest.raises(c_api.NativeError, match="ExecuTorch") as error, library.open(path) as model:
        model.run("forward", np.ones(3, np.float32))
    assert error.value.status == c_api.UNSUPPORTED


@pytest.mark.parametrize("name", [name for name in stored.names() if "/native_" in name])
def test_stored_files_still_run_natively(library, name):
    file = stored.read(name)
    data = [stored.FOLDER / f"{name}.ptd"] if file.data else []
    with library.open(stored.FOLDER / f"{name}.pte", *data) as model:
        for call in file.calls:
            file.assert_outputs(call, model.run(call.method, *call.inputs))


def test_results_whose_sizes_depend_on_data(library, path):
    def detect(_, boxes, scores):
        is_sure = scores > 0.5
        kept = boxes[is_sure][nms(boxes[is_sure], scores[is_sure], 0.3)]
        torch._check(kept.shape[0] < 30)
        numbers = kept.shape[0], scores.max().item(), is_sure.any().item()
        return kept, kept @ kept.T, kept.T > 50, numbers

    model, boxes, scores = Wrap(detect), random_boxes(70), torch.rand(70)
    vkdelegate.export(model, (boxes, scores), path, native=["baseline"])
    with both(library, path, "baseline") as pair:
        with pytest.raises(c_api.NativeError, match="breaks a condition"):
            pair.native.run("forward", boxes.numpy(), scores.numpy() + 1)
        for scale in (0.7, 0.0, 0.6):
            kept, *_ = pair.run("forward", boxes, scores * scale)
            np.testing.assert_array_equal(kept, model(boxes, scores * scale)[0], strict=True)


def test_draws_and_small_matrices(library, path, monkeypatch):
    def draws(self, x):
        noise = torch.randn_like(x)
        return noise.inverse(), torch.multinomial(x, 2), torch.poisson(x * 30), torch.randperm(5)

    x = torch.rand(4, 4)
    vkdelegate.export(Wrap(draws), x, path, native=True)
    monkeypatch.setenv("VKDELEGATE_SEED", str(2**64 - 3))
    with both(library, path, "baseline") as pair:
        (first, *_), (second, *_) = pair.run("forward", x), pair.run("forward", x)
        assert not np.array_equal(first, second)
        pair.native.reset_state()
        pair.python.reset_state()
        assert np.array_equal(pair.run("forward", x)[0], first)
        with pytest.raises(c_api.NativeError, match="probability is negative"):
            pair.native.run("forward", -x.numpy())

    monkeypatch.delenv("VKDELEGATE_SEED")
    with library.open(path) as one, library.open(path) as other:
        assert not np.array_equal(one.run("forward", x)[0], other.run("forward", x)[0])
    with library.open(path, target="baseline") as native:
        for _ in range(2):  # before the generator is on the device, and after
            native.seed(2**64 - 3)
            assert np.array_equal(native.run("forward", x)[0], first)


def test_complex_numbers_and_float64(library, path):
    def shift(self, wave, z, delay):
        spectrum = torch.stft(wave, 16, 4, window=torch.hann_window(16), return_complex=True)
        turns = (self.rates * delay * 1j).exp()
        shifted = spectrum * turns.to(z.dtype)[:, None] + z
        return torch.istft(shifted, 16, 4, window=torch.hann_window(16)), shifted, turns, delay / 3

    model = Wrap(shift, rates=torch.arange(9, dtype=torch.float64) * 1e6)
    inputs = torch.randn(40), torch.randn(11, dtype=torch.complex64), torch.rand(1).double()
    vkdelegate.export(model, inputs, path, native=["baseline"])
    with both(library, path, "baseline") as pair:
        torch.testing.assert_close(
            list(map(torch.tensor, pair.run("forward", *inputs))), model(*inputs)
        )

"""Inputs whose bytes or addresses are unusual: bools that are not 1, aliases and narrow types."""

from itertools import product

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from pte_files import module, program, ramp

import vkdelegate
from vkdelegate.api.in_place import _overlaps_itself
from vkdelegate.cli import main

BYTES = np.array([[255, 0, 2], [0, 128, 1]], np.uint8)
MASK = BYTES.view(bool)


def masked(self, x, mask):
    return x * mask, mask.sum(), ~mask, mask == (x > 0)


@pytest.fixture(scope="module")
def masking():
    return program(module(masked), ramp(2, 3), ramp(2, 3) > 2)


def assert_masks(results):
    for found, expected in zip(results, masked(None, ramp(2, 3), torch.tensor(BYTES != 0))):
        array = found if isinstance(found, np.ndarray) else found.numpy()
        assert array.tobytes() == expected.numpy().tobytes()


def test_any_byte_but_zero_is_true(masking):
    x = ramp(2, 3).numpy()
    with vkdelegate.load(masking) as model:
        for mask in (MASK, np.asfortranarray(MASK), torch.from_numpy(MASK), model.to_device(MASK)):
            assert_masks(model(x, mask))
        assert_masks(model(model.to_device(x), MASK))
        assert model.to_device(MASK[0, 0, ...]).numpy().tobytes() == b"\1"
    assert BYTES[0, 0] == 255


def test_any_byte_but_zero_is_true_in_executorchs_runtime(masking):
    vkdelegate.register()
    method = Runtime.get().load_program(masking).load_method("forward")
    assert_masks(method.execute([ramp(2, 3), torch.from_numpy(MASK)]))


@pytest.mark.parametrize("name", ["mask.npy", "mask.bin"])
def test_any_byte_but_zero_is_true_in_the_commands_files(masking, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.pte").write_bytes(masking)
    np.save("mask.npy", MASK)
    MASK.tofile("mask.bin")
    assert main(["run", "m.pte", "[[1,2,3],[4,5,6]]", name, "-o", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        assert_masks(saved.values())


def test_any_byte_but_zero_is_true_in_a_buffer_and_the_command_times_bfloat16(tmp_path):
    eager = module(lambda self, x, row: x * self.mask[row], mask=torch.from_numpy(MASK))
    x, row, path = ramp(3).bfloat16(), torch.tensor([0]), tmp_path / "m.pte"
    path.write_bytes(program(eager, x, row))
    assert vkdelegate.load(path)(x, row).tolist() == [[1, 0, 3]]
    assert main(["bench", str(path), "--seconds", "0.001"]) == 0


@pytest.fixture(scope="module")
def changing():
    """Changes `a` and `count`, and only reads `b`."""

    def forward(self, a, b, count):
        a.mul_(1000)
        count.add_(100)
        return b * 2

    with vkdelegate.load(program(module(forward), ramp(4), ramp(4), torch.tensor([0]))) as model:
        yield model


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_changed_input_may_not_share_memory(changing, kind):
    base, count = np.ones(8, np.float32), np.zeros(1, np.int64)
    for a, b in ((base[:4], base[:4]), (base[:4], base[3:7]), (base[::2], base[4:])):
        with pytest.raises(vkdelegate.InputError, match=r"'a' .* shares memory with input 'b'"):
            changing(kind(a), b, count)
    with pytest.raises(vkdelegate.InputError, match="shares memory with input 'count'"):
        changing(kind(base[:4]), np.ones(4), base[:2].view(np.int64))
    with pytest.raises(vkdelegate.InputError, match="elements share memory"):
        changing(kind(as_strided(base, (4,), (0,))), np.ones(4), count)
    assert (base.tolist(), count.tolist()) == ([1] * 8, [0])

    assert changing(kind(base[::2]), kind(base[1::2]), count).tolist() == [2] * 4
    assert base.tolist() == [1000, 1] * 4


def test_overlap_within_an_array_is_found_exactly():
    base, shape = np.zeros(64, np.uint8), (2, 3, 2)
    for strides in product(range(-2, 7), repeat=3):
        addresses = {np.dot(index, strides) for index in np.ndindex(shape)}
        assert _overlaps_itself(as_strided(base[16:], shape, strides)) == (len(addresses) < 12)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_change_that_the_callers_type_cannot_hold_is_an_error(changing, kind):
    a, count = np.ones(4, np.float16), np.zeros(1, np.int8)
    changing(kind(a), np.ones(4), kind(count))
    with pytest.raises(vkdelegate.InputError, match=r"'a' .* 1000000.0, .* float16, cannot"):
        changing(kind(a), np.ones(4), np.zeros(1, np.int64))
    wide = np.ones(4, ">f8")
    with pytest.raises(vkdelegate.InputError, match=r"'count' .* 200, .* int8, cannot"):
        changing(wide, np.ones(4), kind(count))
    assert (a.tolist(), wide.tolist(), count.tolist()) == ([1000] * 4, [1] * 4, [100])


def test_every_kind_of_torch_tensor_is_changed(changing):
    with torch.inference_mode():
        frozen = torch.ones(4)
    for a in (frozen, torch.ones(4, requires_grad=True), torch.ones(4).bfloat16()):
        changing(a, changing.to_device(np.ones(4)), torch.tensor([0]))
        assert_array_equal(a.detach().float(), [1000] * 4)

"""The code that other drivers get gives the same answers here."""

import pytest
import torch
from harness import check, rand, record

from scripts.stress import stored
from vkdelegate.format.target import Quirk
from vkdelegate.glsl.baking import bake
from vkdelegate.glsl.build import COMPILED
from vkdelegate.glsl.instructions import Op, instructions, words_of
from vkdelegate.glsl.link import link

SPECIALIZED = range(Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_OP + 1)


def opcodes(spirv):
    return [each[0] & 0xFFFF for each in instructions(words_of(spirv)[5:])]


@pytest.mark.parametrize("name", ["v1/causal", "v1/quantized"])
def test_stored_files_with_the_quirks_of_metal_and_swiftshader(name, quirks):
    quirks(Quirk.NEEDS_BAKED_CONSTANTS, Quirk.STALLS_ON_BRANCHES, Quirk.PRECISE_IS_SLOW)
    file = stored.read(name)
    with file.load() as model:
        file.assert_answers(model)


def test_baking_leaves_no_constant_to_specialize_and_drops_dead_code(quirks):
    def pipeline():
        x = rand(4, 100)
        return record(lambda x: x.softmax(-1), [x]).plan([x.numpy()]).executable.pipelines[-1]

    quirks(without=[Quirk.NEEDS_BAKED_CONSTANTS, Quirk.STALLS_ON_BRANCHES])
    before = opcodes(pipeline().spirv)
    quirks(Quirk.NEEDS_BAKED_CONSTANTS)
    after = opcodes(pipeline().spirv)
    assert not pipeline().constants
    assert set(before) & set(SPECIALIZED) and not set(after) & set(SPECIALIZED)
    assert after.count(Op.SELECTION_MERGE) < 0.7 * before.count(Op.SELECTION_MERGE)


def test_every_shader_can_be_baked():
    for file in COMPILED.glob("*.spv"):
        assert not set(opcodes(bake(link(file.stem, ()).spirv, {}))) & set(SPECIALIZED), file.name


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_codes_decode_without_precise(dtype, quirks):
    quirks(Quirk.PRECISE_IS_SLOW)
    codes = torch.arange(256).to(dtype).reshape(8, 32)
    kernels = check(lambda x: x @ codes.float().T, torch.eye(32)[5:9], tolerance=0)
    assert any("projection" in kernel for kernel in kernels)


def test_every_half_widens_exactly_without_the_devices_help(quirks):
    quirks(without=[Quirk.UNPACKS_HALVES_EXACTLY])
    halves = torch.arange(1 << 16).to(torch.int16).view(torch.float16)
    check(lambda x: (x.float(), x.float().signbit() | x.isnan()), halves, tolerance=0)

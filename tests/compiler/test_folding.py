"""Sizes that are compiled into pipelines, and weights that are packed for one shape."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export
from harness import check, rand, record, to_array
from torch import nn
from torch.export import Dim

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.compiler import targets
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.format.target import Quirk
from vkdelegate.format.tuning import OWN_WEIGHT_TILES, Tuning
from vkdelegate.glsl.folding import FIRST_ID
from vkdelegate.kernels import tiles
from vkdelegate.vk.device import open_device


@pytest.fixture(autouse=True)
def folding(retune):
    retune(folds_sizes=True)


def folded(executable):
    """The values that its pipelines hold."""
    pairs = (pair for each in executable.pipelines for pair in each.constants)
    return {value for identifier, value in pairs if identifier >= FIRST_ID}


def executable_of(function, *inputs):
    return record(function, inputs).plan([to_array(each) for each in inputs]).executable


def compiled(exported, *shapes):
    compiler = Compiler(open_device().target, exported.weights)
    return compiler.prepare(exported.graph).compile([Input(each) for each in shapes])


@pytest.mark.parametrize("is_baked", [False, True])
def test_kernels_give_the_same_answers(is_baked, quirks):
    quirks(*[Quirk.NEEDS_BAKED_CONSTANTS] * is_baked)
    filters, weight = rand(8, 3, 3, 3), rand(16, 8)

    def network(image):
        tokens = F.conv2d(image, filters, padding=1).flatten(2).transpose(1, 2)
        heads = F.layer_norm(F.linear(tokens, weight), (16,))[None]
        return F.scaled_dot_product_attention(heads, heads, heads)

    check(network, rand(1, 3, 7, 5), half=not is_baked)
    assert 35 in folded(executable_of(network, rand(1, 3, 7, 5)))


def test_launches_of_one_size_share_a_pipeline_and_keep_their_own_numbers():
    def lookups(table, first, second):
        return table[first], table[second]

    given = rand(9, 4), torch.tensor([1, 8]), torch.tensor([0, 3])
    check(lookups, *given)
    executable = executable_of(lookups, *given)
    one, other = executable.dispatches[-2:]
    assert one.pipeline == other.pipeline and one.push != other.push
    with pytest.raises(vkdelegate.InputError, match="out of range"):
        record(lookups, given).run([*map(to_array, given[:2]), np.array([0, 9])])


def test_floats_stay_unknown_to_the_driver():
    def scaled(x):
        return F.layer_norm(x * 1.5, (6,), eps=0.25), x * 0.0

    x = rand(5, 6) * 3
    x[0, :2] = torch.tensor([torch.inf, torch.nan])
    check(scaled, x)
    values = folded(executable_of(scaled, x))
    assert 6 in values
    assert values.isdisjoint(np.float32([1.5, 0.25]).view(np.uint32).tolist())


def test_a_launch_in_a_branch():
    def branch(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.softmax(1), lambda x: x.cumsum(1), (x,))

    model, x = Wrap(branch), rand(3, 7).abs()
    exported = export(model, x, native=["baseline"])
    assert_matches(exported, model, (x,), (-x,))
    executable = compiled(exported, x.shape)
    assert executable.rest is None and 7 in folded(executable)


@pytest.mark.parametrize("has_state", [False, True])
def test_only_sizes_that_recur_get_pipelines_of_their_own(has_state):
    def step(self, x):
        return x.sum((0, 1)) + (self.total.add_(1) if has_state else 1)

    shapes = (({0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=64)},),)
    exported = export(Wrap(step, total=torch.zeros(4)), rand(2, 3, 4), dynamic_shapes=shapes)
    found = [bool(folded(compiled(exported, (*each, 4)))) for each in [(1, 1), (8, 1), (1, 9)]]
    assert found == [True, has_state, False]


@pytest.mark.parametrize(("tile", "splits"), list(zip(OWN_WEIGHT_TILES, (1, 2) * 3)))
def test_weights_in_fragment_order(tile, splits, matrix_units, retune):
    retune(cooperative_tiles=(tile,), splits=(splits,), folds_sizes=False)
    weight, bias, gain = rand(176, 512) / 16, rand(176), rand(512)
    kernels = check(lambda x: F.linear(x.relu() * gain, weight, bias), rand(53, 512), half=True)
    assert any("unshared" in each for each in kernels)


@pytest.mark.parametrize("case", ["alone", "dynamic", "two methods", "tied"])
def test_a_weight_that_other_kernels_may_read_is_not_reordered(case, matrix_units, retune):
    retune(cooperative_tiles=(OWN_WEIGHT_TILES[-1], Tuning.cooperative_tiles[5]), splits=(1,))
    layer, x = nn.Linear(256, 64).half(), rand(32, 256).half()
    if case == "two methods":
        methods = {"forward": x, "one": x[:1]}
        programs = {name: torch.export.export(layer, (each,)) for name, each in methods.items()}
        program = vkdelegate.export(programs)
    elif case == "tied":
        program = vkdelegate.export(
            Wrap(lambda self, x: self.layer(x) + self.layer(x[:1]), layer=layer), x
        )
    else:
        shapes = ({0: Dim("rows", max=64)},) if case == "dynamic" else None
        program = vkdelegate.export(layer, x, dynamic_shapes=shapes)
    with vkdelegate.load(program) as model, Inspector(model).watching() as calls:
        model(x)
        kernels = [node.kernel for node in calls[0].compute_graph().nodes]
    assert any("unshared" in each for each in kernels) == (case == "alone")


def test_a_driver_that_may_repeat_a_fragments_elements_gets_no_such_tile():
    for name, is_offered in (("nvidia", True), ("rdna3", False)):
        target = targets.named(name).with_tuning(cooperative_tiles=OWN_WEIGHT_TILES)
        assert bool(tiles.candidates(target, True, False)) == is_offered

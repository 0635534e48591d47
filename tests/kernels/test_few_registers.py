"""The forms of kernels that GPUs with few registers get are right too."""

import pytest
import torch
import torchao.quantization  # noqa: F401  (it registers its operators)
from harness import check, rand, record
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from vkdelegate.backend.operators import attend
from vkdelegate.format.tuning import AttentionTile


def constants_of(function, inputs, shader):
    nodes = record(function, inputs).compute_graph([x.numpy() for x in inputs]).nodes
    return [node.step.constants for node in nodes if node.kernel.startswith(shader)]


@pytest.mark.parametrize("highest", [8, 128], ids=["int4", "int8"])
def test_projection_by_words_and_in_several_passes(retune, highest):
    retune(most_unrolled_depth=4, most_projected_rows=2, most_projection_turns=1)
    codes = torch.randint(-highest, highest, (10, 1120), dtype=torch.int8)
    scales, gain = rand(10, 35) / highest, rand(1120)

    def project(x):
        limits = -highest, highest - 1
        weights = torch.ops.torchao.dequantize_affine(
            codes, [1, 32], scales, None, torch.int8, *limits
        )
        return linear(rms_norm(x, (1120,), gain, 1e-5), weights)

    check(project, rand(3, 1120))
    (found,) = constants_of(project, [rand(3, 1120)], "projection")
    assert (found["BY_WORDS"], found["ROWS"], found["TURNS"]) == (True, 2, 1)


def test_lean_integer_products(retune, level):
    retune(lean_integer_products=True)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((70, 112), (112, 72)))
    check(torch._int_mm, a, b)
    assert [each["STEP_CHUNKS"] for each in constants_of(torch._int_mm, [a, b], "gemm")] == [2]


def test_long_rows_are_streamed_within_the_budget(retune):
    retune(most_held_quads=1)
    softmax, x = torch.nn.Softmax(-1), rand(2, 9001)
    check(softmax, x)
    assert [each["HELD"] for each in constants_of(softmax, [x], "normalize")] == [1]


@pytest.mark.parametrize(("most", "width"), [(4, 64), (7, 20), (1, 128)])
def test_cached_attention_with_fewer_keys_in_flight(retune, most, width):
    retune(most_held_quads=most)

    def step(*operands):
        return attend(*operands, 0.2, None)

    token = [rand(1, heads, 1, width) for heads in (4, 2, 2)]
    inputs = [*token, rand(1, 2, 2, 400, width), torch.tensor([333])]
    check(step, *inputs)
    assert [each["HELD"] for each in constants_of(step, inputs, "attention_cached")] == [4]


@pytest.mark.parametrize(("width", "kernel"), [(16, "cooperative"), (24, "portable")])
def test_a_head_too_wide_for_fragments_goes_without_them(retune, matrix_units, width, kernel):
    retune(attention_tiles=(AttentionTile(1, 1, 2, widest_head=16),))
    kernels = check(scaled_dot_product_attention, *[rand(1, 1, 40, width)] * 3, half=True)
    assert any(each.startswith(f"attention_{kernel}") for each in kernels)

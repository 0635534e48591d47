"""Compares a pipeline on our model with the same on transformers' own."""

import pytest
import transformers
from torch.utils import _pytree as pytree


def assert_pipelines_agree(task, source, ours, inputs, **options):
    part = "tokenizer" if ours.main_input_name == "input_ids" else "image_processor"
    found = transformers.pipeline(task, ours, **{part: ours.processor})(inputs, **options)
    expected = transformers.pipeline(task, str(source), device="cpu")(inputs, **options)
    assert pytree.tree_structure(found) == pytree.tree_structure(expected)
    assert pytree.tree_leaves(found) == pytest.approx(pytree.tree_leaves(expected), abs=1e-4)
    assert len(pytree.tree_leaves(expected)) >= len(inputs)

"""Branches and loops give the same bits in libvkdelegate."""

import flows
import pytest
from check_same_bits import both, clean_validation, library, path  # noqa: F401  (fixtures)
from torch.export import Dim

import vkdelegate
from scripts import c_api


@pytest.mark.parametrize("target", ["baseline", "this device"])
def test_a_branch_with_traps(library, path, target):  # noqa: F811
    target = target if target == "baseline" else library.describe()
    calls = flows.guarded_calls()
    vkdelegate.export(flows.guarded(), calls[0], path, native=[target], max_turns=3)
    with both(library, path, target) as pair:
        for inputs in calls:
            pair.run("forward", *inputs)
        x, ids = calls[0]
        with pytest.raises(c_api.NativeError, match="max_turns=3"):
            pair.native.run("forward", x.numpy() / 100, ids.numpy())


def test_nested_ones_of_any_length(library, path):  # noqa: F811
    calls, device = flows.nested_calls(), library.describe()
    options = {"dynamic_shapes": (({0: Dim("n", min=2, max=3)},),), "max_turns": 3}
    vkdelegate.export(flows.nested(), calls[0], path, native=[device], precision="fp16", **options)
    with both(library, path, device) as pair:
        for inputs in calls:
            pair.run("forward", *inputs)

import pytest

import vkdelegate
from vkdelegate.format.target import Features, Fragment, Quirk, Target
from vkdelegate.format.tuning import ProjectionLayout, Tuning
from vkdelegate.vk.device import open_device


def test_targets_survive_json():
    tuning = Tuning(splits=(2,), projection_layout=ProjectionLayout(64, 32, 1))
    odd = Target("größe", Features(fragment=Fragment(8, 16, 8)), frozenset(Quirk), tuning)
    for target in (Target(), odd, open_device().target):
        copy = Target.from_json(target.to_json().encode("utf-8-sig"))
        assert (copy, hash(copy)) == (target, hash(target))


def test_what_is_left_out_has_its_default():
    given = '{"tuning": {"cores": 3, "dispatch_microseconds": 5}}'
    assert Target.from_json(given) == Target().with_tuning(cores=3, dispatch_microseconds=5.0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "target cannot be"),
        ('{"tuning": {"core": 3}}', "target.tuning has no field 'core'"),
        ('{"tuning": {"splits": [1, true]}}', r"target.tuning.splits\[1\] cannot be True"),
        ('{"features": {"fragment": {"m": 8}}}', "missing 2"),
        ('{"quirks": ["slow"]}', "'slow' is not a valid Quirk"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(vkdelegate.FormatError, match=cause):
        Target.from_json(text)

"""Small seeded versions of the models that `make models` runs."""

from dataclasses import replace

import pytest
from torch import nn

from scripts.models.__main__ import passes
from scripts.models.cases import CASES, build
from scripts.models.compare import compare, export

pytestmark = pytest.mark.whole_model


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "fp32") for name in CASES), ("minilm", "fp16")]
)
def test_model_is_one_delegate_and_matches_eager(name, precision):
    case = build(name, small=True)
    case = replace(case, calls=case.calls[:2])  # each further shape would compile more kernels
    found = compare(case, export(case, precision))
    assert passes(name, precision, found), found


def test_a_wrong_answer_does_not_pass():
    case = replace(build("lstm", small=True), module=nn.Linear(6, 4))
    program = export(case)
    for error in (1e-2, float("nan")):
        case.module.bias.data[0] += error
        assert not passes("linear", "fp32", compare(case, program))

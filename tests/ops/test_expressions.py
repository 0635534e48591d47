"""An expression's value is unknown in Python, so no question about it may get an answer there."""

import operator

import pytest

from vkdelegate.ir.expr import Position


@pytest.mark.parametrize("other", [0, 1.5, True, Position(3)], ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_equality_raises(compare, other):
    for operands in ((Position(3), other), (other, Position(3))):
        with pytest.raises(TypeError, match="equal"):
            compare(*operands)


def test_expressions_are_keys_by_identity():
    one, other = Position(3), Position(3)
    assert {one: 1, other: 2}[one] == 1

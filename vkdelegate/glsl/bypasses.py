"""Gives every `if` a bypass that is never taken, so that SwiftShader can compile long loops.

That driver walks a loop's blocks breadth first, and visits a block once for each way of reaching it
in the fewest steps. So every `if` doubles its work, and thirty in a row stall it. A bypass is the
one shortest way. Its condition is `c || !c`, which folds away wherever `c` does.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from vkdelegate.glsl.instructions import Op, Words, assembled, instruction, instructions, words_of


class _Bypass(NamedTuple):
    start: int  # the block that it leaves from
    condition: int
    choice: int  # the new blocks in which the `if` parts and joins
    join: int


def with_bypasses(spirv: bytes) -> bytes:
    words = words_of(spirv)
    code, ids = list(instructions(words[5:])), count(words[3])
    rewritten = list(_rewritten(code, ids))
    return assembled(words, next(ids), rewritten)


def _rewritten(code: list[Words], ids: Iterator[int]) -> Iterator[Words]:
    boolean = next((words[1] for words in code if words[0] & 0xFFFF == Op.TYPE_BOOL), 0)
    ending: dict[int, _Bypass] = {}  # by the block that each leads to
    label = 0

    def inside(target: int) -> int:
        return ending[target].join if target in ending else target

    for at, words in enumerate(code):
        op = words[0] & 0xFFFF
        if op == Op.SELECTION_MERGE and code[at + 1][0] & 0xFFFF == Op.BRANCH_CONDITIONAL:
            end, condition = words[1], code[at + 1][1]
            ending[end] = bypass = _Bypass(label, condition, next(ids), next(ids))
            opposite, always = next(ids), next(ids)
            yield instruction(Op.LOGICAL_NOT, boolean, opposite, condition)
            yield instruction(Op.LOGICAL_OR, boolean, always, condition, opposite)
            yield words
            yield instruction(Op.BRANCH_CONDITIONAL, always, bypass.choice, end)
            yield instruction(Op.LABEL, bypass.choice)
            yield instruction(Op.SELECTION_MERGE, bypass.join, *words[2:])
        elif op == Op.BRANCH:
            yield instruction(Op.BRANCH, inside(words[1]))
        elif op == Op.BRANCH_CONDITIONAL:
            yield instruction(Op.BRANCH_CONDITIONAL, words[1], *map(inside, words[2:4]))
        elif op == Op.LABEL:
            label = words[1]
            yield from (
                _joined(label, ending[label], code[at + 1], ids) if label in ending else [words]
            )
        elif op != Op.PHI or label not in ending:
            yield words


def _joined(end: int, bypass: _Bypass, first: Words, ids: Iterator[int]) -> Iterator[Words]:
    """glslc makes a phi only for the Boolean result of `&&` or `||`, as a block's `first`."""
    has_phi, inner = first[0] & 0xFFFF == Op.PHI, next(ids)
    yield instruction(Op.LABEL, bypass.join)
    if has_phi:
        sources = [bypass.choice if each == bypass.start else each for each in first[3:]]
        yield instruction(Op.PHI, first[1], inner, *sources)
    yield instruction(Op.BRANCH, end)
    yield instruction(Op.LABEL, end)
    if has_phi:
        yield instruction(Op.PHI, *first[1:3], inner, bypass.join, bypass.condition, bypass.start)

"""Drops the branches of a shader that constant conditions rule out, and the functions that only
those call. It relies on glslc's order of blocks, in which only loops jump backwards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from vkdelegate.glsl.instructions import Decoration, Op, Words, instruction


def pruned(shader: list[Words]) -> list[Words]:
    """Takes and gives the instructions that follow the header."""
    head, *parts = _cut_before(Op.FUNCTION, shader)
    functions = {part[0][2]: part for part in parts}
    truths = {
        words[2]: _op(words) == Op.CONSTANT_TRUE
        for words in head
        if _op(words) in (Op.CONSTANT_TRUE, Op.CONSTANT_FALSE)
    }
    kept: dict[int, list[Words]] = {}
    waiting = [words[2] for words in head if _op(words) == Op.ENTRY_POINT]
    while waiting:
        if (identifier := waiting.pop()) not in kept:
            kept[identifier] = list(_Function(truths).pruned(functions[identifier]))
            waiting += _callees(kept[identifier])
    code = [words for identifier in functions for words in kept.get(identifier, ())]
    results = {words[2] for words in code if len(words) > 2}
    return [words for words in head if not _is_stale(words, results)] + code


class _Function:
    def __init__(self, truths: dict[int, bool]) -> None:
        self._truths = truths
        self._sources: dict[int, set[int]] = {}  # the live blocks that jump to each
        # A live loop or choice names blocks that must exist, even if nothing gets there.
        self._stand_ins: dict[int, Words] = {}

    def pruned(self, function: list[Words]) -> Iterator[Words]:
        signature, *blocks = _cut_before(Op.LABEL, function[:-1])
        yield from signature
        for block in blocks:
            label = block[0][1]
            if block is blocks[0] or label in self._sources:
                yield from self._live(label, block)
            elif label in self._stand_ins:
                yield from (block[0], self._stand_ins[label])
        yield function[-1]

    def _live(self, label: int, block: list[Words]) -> list[Words]:
        block = [self._followed(label, words) for words in block]
        merge, last = block[-2:]
        if _op(merge) == Op.SELECTION_MERGE and last[1] in self._truths:
            block[-2:] = [instruction(Op.BRANCH, last[2] if self._truths[last[1]] else last[3])]
        elif _op(merge) in (Op.SELECTION_MERGE, Op.LOOP_MERGE):
            self._stand_ins[merge[1]] = instruction(Op.UNREACHABLE)
            if _op(merge) == Op.LOOP_MERGE:
                self._stand_ins[merge[2]] = instruction(Op.BRANCH, label)
        for target in _targets(block[-1]):
            self._sources.setdefault(target, set()).add(label)
        return block

    def _followed(self, label: int, words: Words) -> Words:
        """Notes a condition that constants decide, and forgets a phi's dead sources."""
        op, truths = _op(words), self._truths
        if op == Op.PHI:
            pairs = [
                pair for pair in zip(words[3::2], words[4::2]) if pair[1] in self._sources[label]
            ]
            if len(pairs) == 1 and pairs[0][0] in truths:
                truths[words[2]] = truths[pairs[0][0]]
            return instruction(Op.PHI, *words[1:3], *chain.from_iterable(pairs))
        if op == Op.LOGICAL_NOT and words[3] in truths:
            truths[words[2]] = not truths[words[3]]
        elif op in (Op.LOGICAL_AND, Op.LOGICAL_OR):
            deciding, known = op == Op.LOGICAL_OR, [truths.get(each) for each in words[3:]]
            if deciding in known or None not in known:
                truths[words[2]] = deciding if deciding in known else not deciding
        return words


def _op(words: Words) -> int:
    return words[0] & 0xFFFF


def _cut_before(op: Op, code: list[Words]) -> list[list[Words]]:
    starts = [at for at, words in enumerate(code) if _op(words) == op]
    return [code[start:end] for start, end in pairwise([0, *starts, len(code)])]


def _targets(jump: Words) -> Sequence[int]:
    places = {Op.BRANCH: jump[1:], Op.BRANCH_CONDITIONAL: jump[2:4], Op.SWITCH: jump[2::2]}
    return places.get(Op(_op(jump)), ())


def _callees(function: list[Words]) -> Iterator[int]:
    for words in function:
        if _op(words) == Op.FUNCTION_CALL:
            yield words[3]
        elif _op(words) == Op.COOPERATIVE_MATRIX_REDUCE:
            yield words[5]


def _is_stale(words: Words, results: set[int]) -> bool:
    """Whether it marks as precise a value that is gone."""
    return (
        _op(words) == Op.DECORATE
        and words[2] == Decoration.NO_CONTRACTION
        and words[1] not in results
    )

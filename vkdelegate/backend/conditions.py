"""Conditions on the sizes of a method's inputs, and the nodes of a plain graph that check them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from vkdelegate.errors import ExportError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role, Value
from vkdelegate.ops import OPERATORS

SIZE_ASSERTION = "aten._assert_scalar"

_MAX_MESSAGE_LENGTH = 400
_OPERATORS: dict[Any, str] = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
    ast.USub: "neg",
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "and",
    ast.BitOr: "or",
}


@dataclass(frozen=True)
class Condition:
    """A Python expression over the inputs, such as `x.shape[1] % n == 0`."""

    text: str
    source: str = ""  # the line of the model that it came from

    @cached_property
    def tree(self) -> ast.expr:
        return ast.parse(self.text, mode="eval").body

    @cached_property
    def inputs(self) -> set[str]:
        parts = list(ast.walk(self.tree))
        functions = {n for p in parts if isinstance(p, ast.Call) for n in ast.walk(p.func)}
        return {part.id for part in parts if isinstance(part, ast.Name) and part not in functions}

    def __str__(self) -> str:
        text = ast.unparse(self.tree)  # without needless brackets
        if len(text) > _MAX_MESSAGE_LENGTH:
            text = f"{text[:_MAX_MESSAGE_LENGTH]}..."
        return f"{text} (from {self.source})" if self.source else text


def add_checks(graph: Graph, inputs: Mapping[str, int], conditions: Iterable[Condition]) -> None:
    """`inputs` gives the value of each input that the conditions name."""
    known: dict[str, Ref] = {}

    def call(op: str, *args: Argument) -> Ref:
        if op not in OPERATORS:
            raise KeyError(op)
        key = repr((op, args))
        if key not in known:
            known[key] = Ref(graph.add_value(Value("", DType.INT64, role=Role.SCALAR)))
            graph.nodes.append(Node(op, args, (known[key].index,)))
        return known[key]

    def fold(name: str, operands: list[Any]) -> Any:
        return reduce(lambda left, right: call(f"sym.{name}", left, right), map(emit, operands))

    def emit(part: Any) -> Any:
        match part:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return Ref(inputs[name])
            case ast.Subscript(ast.Attribute(tensor, "shape"), dim):
                return call("aten.sym_size.int", emit(tensor), emit(dim))
            case ast.UnaryOp(op, operand):
                return call(f"sym.{_OPERATORS[type(op)]}", emit(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return fold(_OPERATORS[type(op)], [left, right])
            case ast.BoolOp(op, operands):
                return fold(_OPERATORS[type(op)], operands)
            case ast.IfExp(test, if_true, if_false):
                return call("sym.ite", emit(test), emit(if_true), emit(if_false))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return call(f"sym.{name.rpartition('sym_')[2]}", *map(emit, operands))
        raise KeyError(part)

    for condition in conditions:
        try:
            holds = emit(condition.tree)
        except KeyError:
            raise ExportError(
                f"The trace only holds where {condition}, which a file cannot check. Export with "
                "those sizes fixed."
            ) from None
        graph.nodes.append(Node(SIZE_ASSERTION, (holds, str(condition)), ()))

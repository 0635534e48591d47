"""Collects the steps that operators are lowered to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Final, TypeVar

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.chain import Chain, Flattened
from vkdelegate.ir.chain_code import CHECK, View
from vkdelegate.ir.expr import (
    Expr,
    FunctionCall,
    Operand,
    Shape,
    as_expr,
    broadcast_shapes,
    call,
    cast,
    where,
)
from vkdelegate.ir.step import MAX_OPERANDS, OUTERMOST, POINTWISE, Scope, Step
from vkdelegate.ir.tensor import Place, Storage, Take, Tensor, check_shape

Made = TypeVar("Made")

MAX_STEPS = 2_000_000
MAX_STEPS_PER_CALL = 100_000


@dataclass(frozen=True)
class CallContext:
    """All that an operator may know of its call, besides the arguments.

    Calls with equal contexts and like arguments share their steps, so a new fact belongs here.
    """

    half: bool = False  # float32 results may be stored, and products taken, as float16
    wanted: tuple[bool, ...] = (True,) * 4  # which of its results are read
    expendable: Tensor | None = None  # state that only this call reads, and that it replaces
    fast: bool = False  # products may sum short runs in float16, or round rows to int8


@dataclass
class Prepacks:
    """Weights that are derived from others once, on the GPU, and serve every input shape."""

    results: dict[Hashable, Tensor] = field(default_factory=dict)
    steps: dict[Storage, list[Step]] = field(default_factory=dict)


@dataclass
class Work:
    """What all the calls of one graph add to."""

    prepacks: Prepacks = field(default_factory=Prepacks)
    # Whether a weight has no other reader, in this graph or another, and for no other shape.
    is_only_use: Callable[[Storage], bool] = lambda weight: False
    steps: list[Step] = field(default_factory=list)
    faults: list[str] = field(
        default_factory=list
    )  # what each value of the fault flag means, from 1
    rounds_float64: bool = False  # a call on it is computed in float32
    scope: Scope = OUTERMOST  # of the steps that are added now
    shared: dict[Hashable, Any] = field(default_factory=dict)  # see `Builder.once`


class Builder:
    """What one call is lowered with. `layer` only labels its steps and its errors."""

    def __init__(
        self,
        target: Target,
        work: Work | None = None,
        context: CallContext = CallContext(),
        layer: str = "",
    ) -> None:
        self.target, self.features, self.tuning = target, target.features, target.tuning
        self.work = work or Work()
        self.context: Final = context
        self.created: list[Storage] = []
        self._layer = layer
        # Absurd sizes in a file must not keep a lowering busy for good.
        self._most_steps = min(len(self.work.steps) + MAX_STEPS_PER_CALL, MAX_STEPS)

    def empty(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None
    ) -> Tensor:
        shape = tuple(shape)
        check_shape(shape)
        result = Tensor.allocate(dtype, shape, order=order)
        self.created.append(result.storage)
        return result

    def add(self, step: Step) -> None:
        if step.sink and 0 in step.sink.shape:
            return
        if not self.fits(*step.inputs.values(), *step.outputs.values()):
            raise self._too_large()
        if len(self.work.steps) >= self._most_steps:
            raise UnsupportedError(
                f"the limit is {MAX_STEPS_PER_CALL:,} launches for an operator, "
                f"and {MAX_STEPS:,} for a graph"
            )
        step.source = step.source and step.source.coalesced()
        step.sink = step.sink and step.sink.coalesced()
        step.layer, step.scope = self._layer, self.work.scope
        self.work.steps.append(step)

    def compute(
        self,
        value: Operand,
        dtype: DType,
        shape: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """A new tensor that holds `value`, laid out like its operands unless `order` says how."""
        value = as_expr(value)
        shape = value.shape if shape is None else tuple(shape)
        result = self.empty(
            shape, dtype, order_of_operands(value, shape) if order is None else order
        )
        self.write(result, value)
        return result

    def write(self, target: Tensor, value: Operand) -> None:
        """Converts and broadcasts `value` into `target`, a view of a tensor still being built."""
        if target.dtype.is_composite and isinstance(value, Tensor) and value.dtype is target.dtype:
            target, value = target.lanes, value.lanes
        self._store(target, target.shape, cast(value, target.dtype))

    def put(self, target: Tensor, indices: Sequence[Operand], value: Operand) -> None:
        """Stores at computed indices, which must be in range. No two stores may meet."""
        roots = cast(value, target.dtype), _distance(target, indices)
        shape = broadcast_shapes(root.shape for root in roots)
        self._store(target, shape, *roots)

    def _store(self, target: Tensor, shape: Shape, *roots: Expr) -> None:
        whole = self._flatten(shape, roots, reserved=1 + target.storage.is_narrowed).storing(target)
        if 0 not in shape:
            for (chain,) in self.pieces(len(shape), whole):
                self.add(Step(POINTWISE, sink=chain.ordered_like(chain.code.target)))

    def source(self, value: Expr, shape: Shape, row_rank: int, reserved: int = 1) -> Chain:
        """The chain through which a kernel reads `value`, leaving it `reserved` other bindings."""
        return self._flatten(shape, (value,), reserved).source(row_rank)

    def take(self, tensor: Tensor, indices: Sequence[Operand]) -> Expr:
        """The elements at computed indices, one per dimension, which must be in range."""
        if not tensor.numel:
            nothing = _distance(tensor, indices) * 0
            return cast(nothing, tensor.dtype)
        if self.fits(tensor):
            return Take(tensor, _distance(tensor, indices))
        dim = max(range(tensor.rank), key=lambda at: (tensor.shape[at] - 1) * tensor.strides[at])
        index, middle = as_expr(indices[dim]), tensor.shape[dim] // 2
        halves = (
            (tensor.narrow(dim, 0, middle), call("minimum", index, middle - 1)),
            (
                tensor.narrow(dim, middle, tensor.shape[dim] - middle),
                call("maximum", index - middle, 0),
            ),
        )
        low, high = (
            self.compute(
                self.take(half, [*indices[:dim], inside, *indices[dim + 1 :]]), tensor.dtype
            )
            for half, inside in halves
        )
        return where(index < middle, low, high)

    def checked(self, value: Operand, is_valid: Operand, problem: str) -> Expr:
        """The integer `value`. Where it is invalid it becomes 0, and the call raises `problem`."""
        self.work.faults.append(f"{problem} in {self._layer}" if self._layer else problem)
        return call("checked", value, is_valid, len(self.work.faults))

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous else self.copy(tensor)

    def copy(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A dense copy in the same storage type; row-major unless `order` says otherwise."""
        result = self.empty(tensor.shape, tensor.dtype, order)
        if tensor.storage.dtype is DType.FLOAT16:
            result.storage.store_like(tensor.storage)
        self.write(result, tensor)
        return result

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        view = tensor.view(shape)
        return self.reshape(self.copy(tensor), shape) if view is None else view

    def overwritable(self, tensor: Tensor) -> Tensor:
        """A tensor with these contents that may be written to: state is updated in place."""
        is_expendable = tensor is self.context.expendable
        return tensor if is_expendable else self.compute(tensor, tensor.dtype)

    def prepacked(self, recipe: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`recipe(builder, *arguments)`, run once at load if its tensors are all whole weights."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(
            each.storage.place is not Place.WEIGHT or each.numel != each.storage.count
            for each in tensors
        ):
            return recipe(self, *arguments)
        key = (
            recipe,
            *[each.identity if isinstance(each, Tensor) else each for each in arguments],
        )
        prepacks = self.work.prepacks
        if key not in prepacks.results:
            once = Builder(self.target, Work(prepacks), layer=self._layer)
            result = recipe(once, *arguments)
            if result.storage.place is Place.ACTIVATION:
                result.storage.place, result.storage.name = Place.WEIGHT, _name(recipe, arguments)
                prepacks.steps[result.storage] = once.work.steps
            prepacks.results[key] = result
        return prepacks.results[key]

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What an earlier call that is sure to have run made under this key, or else `make()`."""
        steps, shared, key = self.work.steps, self.work.shared, (self.work.scope, key)
        if key in shared:
            made: Made
            made, end, last = shared[key]
            if steps[end - 1 : end] == last:  # its steps have not been taken back
                return made
        result = make()
        shared[key] = result, len(steps), steps[-1:]
        return result

    def fits(self, *tensors: Tensor) -> bool:
        """Whether each tensor can be reached through one binding."""
        limit = self.features.max_binding_bytes
        large = [tensor.window for tensor in tensors if tensor.storage.byte_size > limit]
        return not large or all(end - start <= limit for start, end in large)

    def oversized_view(self, chain: Chain) -> View | None:
        return chain.oversized_view(self.features.max_binding_bytes)

    def pieces(self, rank: int, *chains: Chain) -> Iterator[tuple[Chain, ...]]:
        """Cuts chains along their first `rank` dimensions until every view fits a binding."""
        view = next(filter(None, map(self.oversized_view, chains)), None)
        if view is None:
            yield chains
            return
        shape = chains[0].shape
        reach, dim = max(
            (((shape[at] - 1) * view.strides[at], at) for at in range(rank)), default=(0, 0)
        )
        if not reach:
            raise self._too_large()
        for start, length in halves(shape[dim]):
            yield from self.pieces(rank, *[chain.narrowed(dim, start, length) for chain in chains])

    def _too_large(self) -> UnsupportedError:
        limit = self.features.max_binding_bytes >> 20
        return UnsupportedError(
            f"one piece of its work spans more than the device's {limit} MiB binding"
        )

    def _flatten(self, shape: Shape, roots: Sequence[Expr], reserved: int) -> Flattened:
        limit = min(self.features.max_buffers - reserved, MAX_OPERANDS)
        flat = Flattened(shape, roots)
        code = flat.instructions
        if len(code) <= limit or sum(bool(e.view) or e.function == CHECK for e in code) <= limit:
            return flat
        parts, needs = _Spiller(self, limit).together(roots)
        if len(needs) <= limit:
            return Flattened(shape, parts)
        if reserved == 1:
            raise UnsupportedError("it reads more tensors than the device can bind at once")
        # A kernel may have too few bindings left for even one call, which then runs by itself.
        return Flattened(shape, [self.compute(part, _widest(part)) for part in parts])


def _name(recipe: Callable[..., Tensor], arguments: Sequence[Any]) -> str:
    """The same wherever the same weights are packed in the same way."""
    described = [
        (each.storage.name, repr(each), each.offset) if isinstance(each, Tensor) else each
        for each in arguments
    ]
    digest = sha256(repr((recipe.__module__, recipe.__qualname__, described)).encode())
    return f"packed {digest.hexdigest()[:32]}"


def halves(size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The start and length of two near-equal parts, cut where vector loads stay aligned."""
    middle = size // 16 * 8 or size // 2
    return (0, middle), (middle, size - middle)


class _Spiller:
    """Computes parts of an expression ahead, until the rest needs few enough bindings."""

    def __init__(self, builder: Builder, limit: int) -> None:
        self._builder, self._limit = builder, limit
        self._done: dict[Expr, tuple[Expr, set[Hashable]]] = {}

    def together(
        self, exprs: Sequence[Expr], own: Hashable = None
    ) -> tuple[list[Expr], set[Hashable]]:
        parts = [self._reduce(expr) for expr in exprs]
        while len(needs := ({own} - {None}).union(*(part[1] for part in parts))) > self._limit:
            at = max(range(len(parts)), key=lambda index: len(parts[index][1]))
            part, bindings = parts[at]
            if len(bindings) < 2:
                break
            held = self._builder.compute(part, _widest(part))
            parts[at] = self._done[exprs[at]] = held, {self._binding(held)}
        return [part for part, _ in parts], needs

    def _reduce(self, expr: Expr) -> tuple[Expr, set[Hashable]]:
        if expr not in self._done:
            if isinstance(expr, FunctionCall):
                arguments, needs = self.together(
                    expr.arguments, CHECK if expr.function == CHECK else None
                )
                self._done[expr] = (
                    FunctionCall(expr.function, tuple(arguments), expr.is_float),
                    needs,
                )
            elif isinstance(expr, Take):
                arguments, needs = self.together(expr.arguments, self._binding(expr.tensor))
                self._done[expr] = Take(expr.tensor, arguments[0]), needs
            else:
                self._done[expr] = (
                    expr,
                    {self._binding(expr)} if isinstance(expr, Tensor) else set(),
                )
        return self._done[expr]

    def _binding(self, tensor: Tensor) -> Hashable:
        shared = tensor.storage.byte_size <= self._builder.features.max_binding_bytes
        return tensor.storage if shared else tensor


def _widest(value: Expr) -> DType:
    return DType.FLOAT32 if value.is_float else DType.INT64


def _distance(tensor: Tensor, indices: Sequence[Operand]) -> Expr:
    terms = [
        as_expr(index) if stride == 1 else as_expr(index) * stride
        for index, stride in zip(indices, tensor.strides, strict=True)
    ]
    return sum(terms[1:], terms[0]) if terms else as_expr(0)


def order_of_operands(value: Expr, shape: Shape) -> Sequence[int] | None:
    """The memory order of the first operand that is not broadcast, so that layouts carry on."""
    waiting, seen = [value], set()
    while waiting and len(shape) > 1:
        expr = waiting.pop()
        if expr.shape != shape or expr in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Tensor) and all(
            stride or size == 1 for size, stride in zip(shape, expr.strides, strict=True)
        ):
            return expr.order
        if isinstance(expr, FunctionCall):
            waiting += reversed(expr.arguments)
    return None

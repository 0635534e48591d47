"""Strided views of GPU memory. Making a view moves no data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from math import prod

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.blob_checks import MAX_ELEMENTS
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.expr import Expr, Shape

BINDING_ALIGNMENT = 256  # the most that any device asks of a binding's offset
VECTOR_BYTES = 16  # the widest load; memory is padded so that one never overruns


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Place(IntEnum):
    ACTIVATION = auto()  # planned memory, reused once it is dead
    WEIGHT = auto()
    STATE = auto()
    HOST = auto()  # mapped memory that holds an input or an output
    FLAG = auto()  # a mapped word that a dispatch sets if it fails
    CALLER = auto()  # a device tensor that is passed in or handed back


@dataclass(eq=False, slots=True)
class Storage:
    """A run of elements. Their type is how they are stored, which may be narrower than it looks."""

    dtype: DType
    count: int
    place: Place = Place.ACTIVATION
    is_all_true: bool = False  # known only of constants
    is_narrowed: bool = False  # it holds floats as halves only for speed, so an overflow is a fault
    name: str = ""  # of a weight or of state: the same in all of a file's executables

    def narrow(self) -> None:
        self.dtype, self.is_narrowed = DType.FLOAT16, True

    def store_like(self, other: Storage) -> None:
        self.dtype, self.is_narrowed = other.dtype, other.is_narrowed

    def twin(self) -> Storage:
        """A new activation of this type and size."""
        return Storage(self.dtype, self.count, is_narrowed=self.is_narrowed)

    @property
    def byte_size(self) -> int:
        return -(-self.count * self.dtype.bits // (8 * VECTOR_BYTES)) * VECTOR_BYTES


def window_of(dtype: DType, first: int, last: int) -> tuple[int, int]:
    """The bytes to bind so as to reach elements `first` to `last`, as a start and an end."""
    bits = dtype.bits
    start = first * bits // (8 * BINDING_ALIGNMENT) * BINDING_ALIGNMENT
    return start, round_up((last * bits + bits + 7) // 8, VECTOR_BYTES)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def check_shape(shape: Sequence[int]) -> None:
    count = 1
    for size in shape:
        if not isinstance(size, int) or size < 0:
            raise UnsupportedError(f"{tuple(shape)} is not a shape")
        count *= size or 1
    if count > MAX_ELEMENTS:
        raise UnsupportedError(f"shape {tuple(shape)} has more than {MAX_ELEMENTS:,} elements")


def wrap_dim(dim: int, rank: int) -> int:
    """Resolves a negative dimension. Rank 0 counts as rank 1, as in PyTorch."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise UnsupportedError(f"dimension {dim} is out of range for rank {rank}")
    return dim % rank


class Tensor(Expr):
    """Strides and the offset count the storage's elements, of which a complex number takes two."""

    __slots__ = ("dtype", "offset", "storage", "strides")

    def __init__(
        self,
        storage: Storage,
        dtype: DType,
        shape: Shape,
        strides: Shape | None = None,
        offset: int = 0,
    ) -> None:
        self.storage, self.dtype, self.shape, self.offset = storage, dtype, shape, offset
        self.strides = dense_strides(shape) if strides is None else strides
        self.is_float, self.arguments = dtype.is_float, ()

    @staticmethod
    def allocate(
        dtype: DType,
        shape: Shape,
        place: Place = Place.ACTIVATION,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """A dense tensor in a new storage."""
        storage = Storage(dtype.lane, prod(shape) * (1 + dtype.is_complex), place)
        return Tensor.filling(storage, dtype, shape, order)

    @staticmethod
    def filling(
        storage: Storage, dtype: DType, shape: Shape, order: Sequence[int] | None = None
    ) -> Tensor:
        strides = dense_strides(shape, order)
        return Tensor(
            storage, dtype, shape, tuple(2 * n for n in strides) if dtype.is_complex else strides
        )

    @staticmethod
    def from_lanes(lanes: Tensor, dtype: DType) -> Tensor:
        """The reverse of `lanes`."""
        rank = lanes.rank - dtype.is_complex
        return Tensor(lanes.storage, dtype, lanes.shape[:rank], lanes.strides[:rank], lanes.offset)

    @staticmethod
    def from_pairs(pairs: Tensor) -> Tensor:
        """The reverse of `pairs`. Each pair must be side by side in memory."""
        assert pairs.strides[-1] == 1 or not pairs.numel
        dtype = DType.COMPLEX128 if pairs.dtype.is_double else DType.COMPLEX64
        return Tensor.from_lanes(pairs, dtype)

    @property
    def lanes(self) -> Tensor:
        """The same memory in a type that shaders know."""
        x = self.pairs if self.dtype.is_complex else self
        return Tensor(x.storage, x.dtype.lane, x.shape, x.strides, x.offset)

    @property
    def pairs(self) -> Tensor:
        """Of a complex tensor: its real and imaginary parts, along a new last dimension."""
        shape, strides = (*self.shape, 2), (*self.strides, 1)
        return Tensor(self.storage, self.dtype.part, shape, strides, self.offset)

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.pairs.select(-1, 0), self.pairs.select(-1, 1)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, shape={self.shape}, strides={self.strides})"

    @property
    def identity(self) -> Hashable:
        """Equal for the same view of the same memory."""
        return self.storage, self.dtype, self.shape, self.strides, self.offset

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def reach(self) -> int:
        """The distance from the first element to the last."""
        return sum([(size - 1) * step for size, step in zip(self.shape, self.strides) if size])

    @property
    def window(self) -> tuple[int, int]:
        return window_of(self.storage.dtype, self.offset, self.offset + self.reach)

    @property
    def window_offset(self) -> int:
        """Where a shader finds the first element when the window is bound."""
        return self.offset % (8 * BINDING_ALIGNMENT // self.storage.dtype.bits)

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=self.strides.__getitem__, reverse=True)

    @property
    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def has_aligned_rows(self, multiple: int) -> bool:
        """Whether rows are contiguous and can be read `multiple` elements at a time."""
        outer = zip(self.shape[:-1], self.strides, strict=False)
        return (
            self.strides[-1] == 1
            and self.shape[-1] % multiple == 0
            and self.offset % multiple == 0
            and all(size == 1 or stride % multiple == 0 for size, stride in outer)
        )

    def moved(self, twins: Mapping[Storage, Storage]) -> Tensor:
        return Tensor(twins[self.storage], self.dtype, self.shape, self.strides, self.offset)

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        """Any view of the same memory. The caller answers for staying inside this one."""
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, dims: Sequence[int]) -> Tensor:
        rank = len(self.shape)
        dims = [wrap_dim(dim, rank) for dim in dims]
        if sorted(dims) != list(range(rank)):
            raise UnsupportedError(f"{dims} is no permutation of {rank} dimensions")
        return self.restride([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def transpose(self, first: int = -2, second: int = -1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        first, second = wrap_dim(first, len(shape)), wrap_dim(second, len(shape))
        if first != second:
            shape[first], shape[second] = shape[second], shape[first]
            strides[first], strides[second] = strides[second], strides[first]
        return self.restride(shape, strides)

    def move(self, source: int, destination: int) -> Tensor:
        source = wrap_dim(source, self.rank)
        dims = [dim for dim in range(self.rank) if dim != source]
        dims.insert(wrap_dim(destination, self.rank), source)
        return self.permute(dims) if self.rank else self

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Tensor:
        dim = wrap_dim(dim, self.rank)
        inside = start >= 0 and start + (length - 1) * step < self.shape[dim]
        if length < 0 or step < 1 or (length and not inside):
            raise UnsupportedError(
                f"{length} elements from {start} do not fit in a dimension of {self.shape[dim]}"
            )
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step if length > 1 else strides[dim]
        return self.restride(shape, strides, start * self.strides[dim] if length else 0)

    def select(self, dim: int, index: int) -> Tensor:
        dim = wrap_dim(dim, self.rank)
        row = self.narrow(dim, index + self.shape[dim] if index < 0 else index, 1)
        return row.restride(
            row.shape[:dim] + row.shape[dim + 1 :], row.strides[:dim] + row.strides[dim + 1 :]
        )

    def unsqueeze(self, dim: int) -> Tensor:
        dim = wrap_dim(dim, self.rank + 1)
        return self.restride(
            (*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:])
        )

    def expand(self, shape: Sequence[int]) -> Tensor:
        return self.restride(shape, broadcast_strides(self.shape, self.strides, tuple(shape)))

    def unexpanded(self, rank: int) -> Tensor:
        """This tensor with the repeated ones among its first `rank` dimensions cut to size 1."""
        shape = [
            min(size, 1) if dim < rank and not self.strides[dim] else size
            for dim, size in enumerate(self.shape)
        ]
        return self.restride(shape, self.strides)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        dim = wrap_dim(dim, self.rank)
        if prod(sizes) != self.shape[dim]:
            raise UnsupportedError(
                f"a dimension of {self.shape[dim]} does not split into {tuple(sizes)}"
            )
        inner = [stride * self.strides[dim] for stride in dense_strides(tuple(sizes))]
        shape = (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])
        return self.restride(shape, (*self.strides[:dim], *inner, *self.strides[dim + 1 :]))

    def view(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if that takes a copy."""
        shape = tuple(shape)
        if prod(shape) != self.numel or min(shape, default=0) < 0:
            raise UnsupportedError(f"shape {self.shape} cannot be reshaped to {shape}")
        if not self.numel:
            return self.restride(shape, dense_strides(shape))
        old = [dim for dim in zip(self.shape, self.strides, strict=True) if dim[0] != 1]
        strides, left, step = [], 1, 1  # `left` is how much of the current run remains to cover
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, step = old.pop()
            while left % size:
                outer_size, outer_stride = old.pop()
                if outer_stride != left * step:
                    return None
                left *= outer_size
            strides.append(step)
            left, step = left // size, step * size
        return self.restride(shape, strides[::-1])


class Take(Expr):
    """The element at a computed distance from a tensor's first. Made by `Builder.take`."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor, distance: Expr) -> None:
        self.tensor, self.arguments = tensor, (distance,)
        self.shape, self.is_float = distance.shape, tensor.is_float


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    if shape == target:
        return strides
    added = len(target) - len(shape)
    kept = [
        0 if size == 1 else stride
        for size, stride, wanted in zip(shape, strides, target[added:])
        if size in (1, wanted)
    ]
    if added < 0 or len(kept) != len(shape) or min(target) < 0:
        raise UnsupportedError(f"shape {shape} does not broadcast to {target}")
    return (0,) * added + tuple(kept)

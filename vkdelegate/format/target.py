"""A target: all that the compiler knows of a device. It is plain data, and has a JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from enum import Enum
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from vkdelegate.errors import FormatError
from vkdelegate.format.tuning import Tuning

LEVELS = ("all", "portable", "baseline")

_Data = TypeVar("_Data")


@dataclass(frozen=True)
class Fragment:
    """The shape of a cooperative-matrix product."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Features:
    """What a device can do. The defaults are what every Vulkan 1.1 device guarantees."""

    max_invocations: int = 128
    max_shared_bytes: int = 16 * 1024
    max_groups: int = 65535
    max_buffers: int = 4
    max_binding_bytes: int = 1 << 27
    max_allocation_bytes: int = 1 << 30
    subgroup_size: int = 0  # 0 unless shaders can shuffle within full subgroups of a fixed size
    fragment: Fragment | None = None  # for float16 operands and float32 sums
    fragment_conversions: bool = False  # sums reduce by row, and become left operands, in registers
    int8_fragment: Fragment | None = None  # for int32 sums
    packed_dot: bool = False  # shaders can take the dot product of the bytes of two words
    half_arithmetic: bool = False  # shaders can compute in float16
    float_controls: bool = False  # shaders can ask to keep float32's infinities, NaN and -0
    unified_memory: bool = False  # mapped memory is as near as any, and takes atomics


class Quirk(str, Enum):
    """Something that a driver does, and that no query of Vulkan reveals."""

    LOCKSTEP_SUBGROUPS = "lockstep_subgroups"  # see glsl/lib/cooperative.glsl
    PACKS_HALVES_EXACTLY = "packs_halves_exactly"  # see glsl/lib/halves.glsl
    UNPACKS_HALVES_EXACTLY = "unpacks_halves_exactly"
    KEEPS_INFINITIES = "keeps_infinities"  # see glsl/lib/infinities.glsl
    DEALS_FRAGMENTS_EVENLY = "deals_fragments_evenly"  # no two invocations hold the same element
    PRECISE_IS_SLOW = "precise_is_slow"  # see glsl/packed/codes.glsl
    NEEDS_BAKED_CONSTANTS = "needs_baked_constants"  # see glsl/baking.py
    STALLS_ON_BRANCHES = "stalls_on_branches"  # see glsl/bypasses.py


# Without these, no shader works on the drivers that have them.
FAULTS = frozenset({Quirk.NEEDS_BAKED_CONSTANTS, Quirk.STALLS_ON_BRANCHES})


@dataclass(frozen=True)
class Target:
    name: str = "baseline"
    features: Features = field(default_factory=Features)
    quirks: frozenset[Quirk] = frozenset()
    tuning: Tuning = field(default_factory=Tuning)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:  # a target is part of a cache's key for every dispatch
        return hash((self.features, self.tuning))

    def with_features(self, **changes: Any) -> Target:
        return replace(self, features=replace(self.features, **changes))

    def with_tuning(self, **changes: Any) -> Target:
        return replace(self, tuning=replace(self.tuning, **changes))

    def restricted(self, level: str) -> Target:
        """This target held to one of `LEVELS`."""
        if level == "baseline":
            return Target(quirks=self.quirks & FAULTS, tuning=self.tuning)
        if level == "portable":
            return self.with_features(fragment=None, fragment_conversions=False, int8_fragment=None)
        return self

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, default=sorted)

    @classmethod
    def from_json(cls, text: str | bytes) -> Target:
        """A field that is left out has its default."""
        return read_json(cls, text, "target")


def read_json(kind: type[_Data], text: str | bytes, what: str) -> _Data:
    """A dataclass from its JSON form."""
    try:
        data: _Data = _parse(kind, json.loads(text), what)
    except (TypeError, ValueError) as error:
        raise FormatError(f"This is not the JSON of a {what}: {error}.") from None
    return data


def _parse(kind: Any, data: Any, path: str) -> Any:
    """`data` as a value of the annotated type `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, UnionType):
        return None if data is None and NoneType in arguments else _parse(arguments[0], data, path)
    if origin in (tuple, frozenset) and isinstance(data, list):
        return origin(_parse(arguments[0], item, f"{path}[{at}]") for at, item in enumerate(data))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        hints = get_type_hints(kind)
        if unknown := data.keys() - hints:
            raise ValueError(f"{path} has no field {min(unknown)!r}")
        return kind(**{key: _parse(hints[key], data[key], f"{path}.{key}") for key in data})
    if kind is Quirk or type(data) is kind or (kind, type(data)) == (float, int):
        return kind(data)
    raise ValueError(f"{path} cannot be {data!r}")

"""Sizes that several kernels choose in the same way."""

from __future__ import annotations

from vkdelegate.format.target import Features

_MOST_SMALL_DIVIDENDS = 1 << 20


def group_size(features: Features, wanted: int = 256) -> int:
    return min(wanted, power_of_two_below(features.max_invocations))


def power_of_two_below(value: int) -> int:
    return 1 << max(value, 1).bit_length() - 1


def power_of_two_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def dividends_below(limit: int) -> dict[str, int]:
    """For `quotient` in `glsl/lib/common.glsl`."""
    return {"SMALL_DIVIDENDS": limit <= _MOST_SMALL_DIVIDENDS}


def with_subgroups(shader: str, features: Features) -> str:
    return f"{shader}.subgroups" if features.subgroup_size else shader


def team_constants(features: Features, team: int, interleaved: bool = False) -> dict[str, int]:
    """For `glsl/lib/team.glsl`."""
    size = group_size(features, 256 if interleaved else max(team, 128))
    return {"GROUP_SIZE": size, "TEAM_SIZE": min(team, size), "INTERLEAVED": interleaved}


def team_groups(constants: dict[str, int], teams: int) -> int:
    return -(-teams * constants["TEAM_SIZE"] // constants["GROUP_SIZE"])

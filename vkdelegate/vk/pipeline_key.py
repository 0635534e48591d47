"""What tells pipelines apart. It stands alone so that planning needs no Vulkan loader."""

from typing import NamedTuple

from vkdelegate.glsl.link import Program


class PipelineKey(NamedTuple):
    program: Program
    constants: tuple[tuple[int, int], ...]  # (specialization id, value)
    subgroup_size: int  # 0 leaves it to the driver
    sliced: bool = False  # whether a launch may cover only part of its grid

"""Runs on a shim, under the Python of Debian's tree.

probe report FILE          pickles what the driver says of its device
probe compile FILE...      replaces each pickled pipeline with its statistics, in FILE.json
"""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scripts.stress.driver import intercepted
from vkdelegate.vk.api import NULL, Handle, ffi, lib, listing, text, vk
from vkdelegate.vk.device import open_device
from vkdelegate.vk.instance import choose_device

_EXTENSION = b"VK_KHR_pipeline_executable_properties"
_VALUE_FIELDS = "b32", "i64", "u64", "f64"  # by VkPipelineExecutableStatisticFormatKHR


def compile_all(files: Sequence[Path]) -> None:
    """Through the runtime's own calls, which get only what it takes to keep statistics."""
    with intercepted() as driver:
        driver.stand_ins["vkCreateDevice"] = _create_device
        driver.stand_ins["vkCreateComputePipelines"] = _create_pipeline
        device = open_device()
        for file in files:
            (pipeline,) = device.pipelines.get([pickle.loads(file.read_bytes())])
            found = _statistics(device.context.handle, pipeline.handle)
            file.write_text(json.dumps(found))
            file.replace(file.with_suffix(".json"))


def _create_device(physical: Handle, info: Any, *rest: Any) -> Any:
    extension = ffi.new("char[]", _EXTENSION)
    given = [info.ppEnabledExtensionNames[at] for at in range(info.enabledExtensionCount)]
    info.ppEnabledExtensionNames = names = ffi.new("char*[]", [*given, extension])
    info.enabledExtensionCount = len(names)
    feature = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=1)
    feature.pNext, info.pNext = ffi.cast("void*", info.pNext), ffi.addressof(feature)
    return lib.vkCreateDevice(physical, info, *rest)


def _create_pipeline(device: Handle, _cache: Handle, count: int, info: Any, *rest: Any) -> Any:
    info.flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
    return lib.vkCreateComputePipelines(device, NULL, count, info, *rest)


def _statistics(device: Handle, pipeline: Handle) -> dict[str, float]:
    name = "vkGetPipelineExecutableStatisticsKHR"
    query = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(device, name.encode()))
    info = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline)
    tag = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR
    found = listing("VkPipelineExecutableStatisticKHR", query, device, ffi.addressof(info), tag=tag)
    return {text(each.name): getattr(each.value, _VALUE_FIELDS[each.format]) for each in found}


if __name__ == "__main__":
    verb, paths = sys.argv[1], [Path(name) for name in sys.argv[2:]]
    if verb == "report":
        paths[0].write_bytes(pickle.dumps(choose_device().report))
    else:
        compile_all(paths)

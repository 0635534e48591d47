"""ExecuTorch's own Vulkan partitioner, made quiet and quick enough for tests."""

import functools
import logging

from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.patterns import fusable_patterns

__all__ = ["VulkanPartitioner"]

logging.getLogger().setLevel(logging.WARNING)  # importing it has changed this for everyone
for pattern in fusable_patterns.values():  # or it exports each again for every delegate
    pattern.get_graphs_fn = pattern.get_graphs_fn and functools.cache(pattern.get_graphs_fn)

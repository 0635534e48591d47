"""Which nodes go to the GPU, and why the others do not."""

from vkdelegate.partitioner.partitioner import VulkanPartitioner

__all__ = ["VulkanPartitioner"]

"""Makes small .pte files for the tests of the loader, the bridge and the command."""

import torch
from executorch.exir import to_edge_transform_and_lower

from vkdelegate import VulkanPartitioner
from vkdelegate.format import pte, pte_reader
from vkdelegate.format.source import Source


def module(forward, **buffers):
    """A module with this `forward`, which takes `self` first."""
    made = type("Example", (torch.nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        made.register_buffer(name, value.clone())
    return made


def lower(programs, partitioners=None, config=None, **options):
    partitioners = [VulkanPartitioner()] if partitioners is None else partitioners
    edge = to_edge_transform_and_lower(programs, partitioner=partitioners, **options)
    return edge.to_executorch(config)


def program(model, *args, kwargs=None, dynamic_shapes=None, **options):
    """The bytes of a .pte."""
    exported = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    return lower(exported, **options).buffer


def instructions(data, method="forward"):
    calls = pte_reader.read_program(Source(data)).methods[method].instructions
    return [call.backend if isinstance(call, pte.DelegateCall) else call.operator for call in calls]


def ramp(*shape):
    """Distinct small whole numbers, on which float32 arithmetic is exact."""
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)

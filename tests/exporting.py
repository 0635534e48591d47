"""What the tests of the export side share."""

import torch
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.format.blob import read_graph
from vkdelegate.format.graph import Role
from vkdelegate.format.pte import DelegateCall
from vkdelegate.format.pte_reader import read_program
from vkdelegate.format.source import Source
from vkdelegate.pytorch.compat import less_overhead


class Wrap(torch.nn.Module):
    """Makes a module of `function(self, *inputs)`. Plain tensors in `members` become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Exported:
    """The contents of a .pte."""

    def __init__(self, data, method="forward"):
        self.data = data
        program = read_program(Source(data))
        self.weights = program.named_data
        steps = program.methods[method].instructions
        self.graphs = [read_graph(step.blob) for step in steps if isinstance(step, DelegateCall)]
        self.on_cpu = [step.operator for step in steps if not isinstance(step, DelegateCall)]

    @property
    def graph(self):
        """The one delegate, which must have nothing beside it."""
        assert (len(self.graphs), self.on_cpu) == (1, [])
        return self.graphs[0]

    @property
    def ops(self):
        return [node.op for graph in self.graphs for node in graph.nodes]

    def held(self, role=Role.CONSTANT):
        return {v.name: v for graph in self.graphs for v in graph.values if v.role is role}

    def load(self):
        return vkdelegate.load(self.data)


def export(model, *inputs, **options):
    return Exported(vkdelegate.export(model, inputs, **options))


@less_overhead()
def lower(model, *inputs, route="to_edge", partitioner=None, dynamic_shapes=None):
    """Exports through ExecuTorch's own functions."""
    partitioner = partitioner or vkdelegate.VulkanPartitioner()
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    config = EdgeCompileConfig()
    if route == "to_edge":
        edge = to_edge(program, compile_config=config).to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(
            program, partitioner=[partitioner], compile_config=config
        )
    return Exported(edge.to_executorch().buffer)


def phases_of(exported, *inputs):
    """How often a call waits for the GPU."""
    with exported.load() as loaded, Inspector(loaded).watching() as phases:
        loaded(*inputs)
    return len(phases)


def assert_matches(exported, model, *calls, tolerance=1e-4):
    """Compares with eager over the calls in turn. Each is a tuple of inputs."""
    with exported.load() as loaded, torch.no_grad():
        for inputs in calls:
            found = loaded(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
            torch.testing.assert_close(found, model(*inputs), rtol=tolerance, atol=tolerance)

"""Files with `force_fp16` get the rules that our own exports get."""

import torch
from executorch.exir import EdgeCompileConfig
from exporting import Wrap
from pte_files import program
from their_backend import VulkanPartitioner
from torch import nn

import vkdelegate
from vkdelegate.api.model_file import ModelFile


def test_wide_values_keep_float32_up_to_a_written_out_norm():
    def forward(self, x, positions):
        wide = self.first(x * positions.float())
        norm = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.second(norm * self.gain), 1 / (1 - torch.sigmoid(x * 9))

    model = Wrap(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 4), gain=torch.rand(32))
    inputs = torch.linspace(-1, 1, 64).reshape(2, 32), torch.tensor([[7], [900_000]])
    data = program(
        model.requires_grad_(False),
        *inputs,
        partitioners=[VulkanPartitioner({"force_fp16": True})],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    file = ModelFile(data)
    nodes = [node for graph in file.graphs(file.method(None)).values() for node in graph.nodes]
    assert [node.half for node in nodes if node.op == "aten.linear"] == [False, True]
    with vkdelegate.load(data) as loaded:
        torch.testing.assert_close(loaded(*inputs), model(*inputs), rtol=5e-3, atol=5e-3)

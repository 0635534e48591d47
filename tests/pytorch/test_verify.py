"""`verify`, as a function and as a command."""

import inspect
import json
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import vkdelegate
from vkdelegate.cli import main
from vkdelegate.ops import OPERATORS


class Gate(nn.Module):
    def forward(self, x):
        return x.tanh() * x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), Gate())
        self.head = nn.Linear(32, 4)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return self.head(self.blocks(x)) + self.calls / 100


def test_a_planted_kernel_is_named(monkeypatch):
    model, x = Net(), torch.randn(3, 32)
    program = torch.export.export(model, (x,))
    right = vkdelegate.verify(program)
    assert right and right.error < 1e-5 and right.layer is None

    wrong = replace(OPERATORS["aten.tanh"], lower=OPERATORS["aten.sin"].lower)
    monkeypatch.setitem(OPERATORS, "aten.tanh", wrong)
    result = vkdelegate.verify(model, x)
    line = inspect.getsourcelines(Gate.forward)[1] + 1
    assert not result
    assert (result.cause, result.layer, result.op) == ("diverges", "blocks.3", "aten.tanh")
    assert result.source == f"test_verify.py:{line}"
    assert "layer 'blocks.3'" in str(result)
    assert model.calls == 0


def test_the_command_names_an_overflow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).requires_grad_(False)
    model[1].weight *= 2000
    torch.export.save(torch.export.export(model, (torch.randn(16, 32),)), "m.pt2")
    np.save("large.npy", np.random.default_rng(0).standard_normal((16, 32)) * 300)
    line = ["verify", "m.pt2", "large.npy", "--precision", "fp16", "--json"]
    assert main(line) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["cause"], report["layer"]) == (False, "overflows", "1")
    assert main([*line, "--keep-fp32", "1", "--keep-fp32", "2"]) == 0
    assert main(["verify", "large.npy"]) == 1
    assert "torch.export.save" in capsys.readouterr().err

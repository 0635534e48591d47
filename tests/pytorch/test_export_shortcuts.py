"""The patches that make exporting faster do save work, and change nothing in the file."""

import pytest
import torch
from exporting import Wrap
from torch import nn
from torch.export import Dim, exported_program

import vkdelegate
from vkdelegate.pytorch import compat, shortcuts

pytestmark = pytest.mark.skipif(
    not shortcuts.SHORTCUTS.keys() >= shortcuts.BEFORE_EXECUTORCH_1_6.keys(),
    reason="they are off for this ExecuTorch",
)

X, ROWS = torch.linspace(-2, 2, 12).reshape(3, 4), {"dynamic_shapes": (({0: Dim("rows", max=9)},),)}


def like_calls(self, x):
    """They differ only in a type, a layout, or the kind of a number."""
    counts = x.long()
    parts = x * 2, x.half() * 2, counts * 2, counts * 2.0, x.t().clone().t() * 2, x * x.shape[0]
    return self.linear(self.linear(x).relu()).relu(), *parts


def two_selections(self, x):
    return x[x > 0].sum() + x[x.neg() > 0].sum()


def returned_state(self, x):
    self.state.add_(x)
    return self.state


@pytest.mark.filterwarnings("ignore:Part of the model")
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (like_calls, ROWS | {"precision": "fp16"}),
        (like_calls, ROWS | {"block": ["relu", "linear"]}),
        (two_selections, {}),
        (returned_state, {}),
    ],
)
def test_the_file_is_the_same_without_them(function, options, monkeypatch):
    model = Wrap(function, linear=nn.Linear(4, 4), state=torch.zeros(3, 4))

    files = []
    for taken in (shortcuts.SHORTCUTS, {}):
        monkeypatch.setattr(shortcuts, "SHORTCUTS", taken)
        files.append(vkdelegate.export(model, X, **options))
    assert files[0] == files[1]


def test_a_model_is_decomposed_once_and_like_layers_are_worked_out_once(monkeypatch):
    decompose, decompositions, shapes = exported_program._decompose_exported_program, [], []
    monkeypatch.setattr(
        exported_program,
        "_decompose_exported_program",
        lambda *args, **named: decompositions.append(1) or decompose(*args, **named),
    )
    generate = compat._find("executorch.exir.program._program._generate_edge_program")

    def generate_and_look(*args, **named):
        program = generate(*args, **named)
        shapes.extend(node.meta["val"] for node in program.graph.nodes if "tanh" in node.name)
        return program

    monkeypatch.setattr(
        "executorch.exir.program._program._generate_edge_program", generate_and_look
    )
    vkdelegate.export(Wrap(lambda self, x: x.tanh().tanh().view(x.shape[0], 2, 2)), X, **ROWS)
    assert len(decompositions) == 1
    assert shapes[0] is shapes[1]

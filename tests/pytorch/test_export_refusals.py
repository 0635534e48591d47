from dataclasses import replace

import pytest
import torch
from executorch.exir import to_edge
from exporting import Wrap, assert_matches, export, lower
from torch import nn, randn
from torch.export import Dim

import vkdelegate
from vkdelegate import ExportError, InternalError
from vkdelegate.ops import OPERATORS

X = torch.linspace(1, 2, 4)
IMAGE = randn(2, 3, 5, 4)

pytestmark = pytest.mark.filterwarnings("ignore:Part of the model")


def plain(function):
    return Wrap(lambda self, *inputs: function(*inputs))


bessel = plain(torch.special.bessel_j0)


def test_a_call_that_nothing_can_run_is_named_with_its_layer_and_line():
    with pytest.raises(ExportError, match=r"bessel_j0 in layer '1' at \w+\.py:\d"):
        export(nn.Sequential(nn.ReLU(), bessel), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x * 1j).logcumsumexp(0), r"logcumsumexp.*does not run it on complex"),
        (lambda x: torch.cond(x.sum() > 0, torch.special.bessel_j0, torch.sin, (x,)), "bessel_j0"),
        (lambda x: x.sum().item(), "it returns no tensor"),
        (
            lambda x: x if x.sum() > 0 else -x,
            r"^Export cannot trace the model at test_.*torch.cond",
        ),
    ],
)
def test_other_calls_that_cannot_run(function, message):
    with pytest.raises(ExportError, match=message):
        export(plain(function), X)


@pytest.mark.parametrize("options", [{"block": "special_bessel_j0"}, {"allow": "mm"}])
def test_a_call_that_is_left_out_may_have_a_kernel_in_the_app(options):
    assert export(bessel, X, **options).on_cpu == ["aten::special_bessel_j0.out"]


def test_so_may_a_custom_operator():
    with torch.library._scoped_library("app", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        assert export(plain(torch.ops.app.twice), X).on_cpu == ["app::twice.out"]


def test_a_refusal_of_dynamic_shapes_opens_with_the_remedy():
    with pytest.raises(ExportError, match=r"^[^\n]*Dim.AUTO[^\n]*\ntorch says"):
        export(plain(lambda x: x.view(2, 2)), X, dynamic_shapes=(({0: Dim("n")},),))


def test_train_mode_is_named_in_a_refusal():
    with pytest.raises(ExportError, match=r"^The model is in train mode: call eval\(\)"):
        export(nn.BatchNorm2d(3), IMAGE)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout2d()])
def test_train_mode_is_named_where_it_can_run(layer):
    with pytest.warns(UserWarning, match=r"call eval\(\)") as caught:
        vkdelegate.export(layer, IMAGE)
    assert __file__ in [each.filename for each in caught]


@pytest.mark.parametrize("route", ["export", "split", "transform_and_lower"])
def test_checks_on_data_do_not_break_export(route):
    def function(ids, x):
        y = x.sin() * 2
        torch._check_tensor_all((ids == 7).sum() == 2)
        torch._check((y > 0).sum().item() == x.shape[0])
        first = ids[0].item()
        torch._check(first > 0)
        return y * first

    model, inputs = plain(function), (torch.tensor([1, 7, 7]), X)
    if route == "transform_and_lower":
        exported = lower(model, *inputs, route=route)
    else:
        exported = export(model, *inputs, block=["sin"] * (route == "split"))
    assert exported.on_cpu == ["aten::sin.out"] * (route == "split")
    assert_matches(exported, model, inputs)


@pytest.mark.parametrize("block", [[], ["convolution"]])
def test_channels_last_tensors_may_meet_the_cpu(block):
    def function(self, x):
        y = self.conv(x + 1).contiguous(memory_format=torch.channels_last)
        return (y.double() * 2).float() + 1

    model = Wrap(function, conv=nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last))
    assert_matches(export(model, IMAGE, block=block, float64="cpu"), model, (IMAGE,))
    assert not model.conv.weight.is_contiguous()


def test_only_a_buffer_can_keep_a_change():
    embedding = nn.Embedding(6, 4, max_norm=0.5)
    weight = embedding.weight.clone()
    with pytest.raises(ExportError, match=r"parameter 'weight' in place.*max_norm"):
        export(embedding, torch.tensor([1, 2]))
    assert torch.equal(embedding.weight, weight)

    model = Wrap(lambda self, x: self.total.add_(x) * 2)
    model.total = torch.zeros(4)
    with pytest.raises(ExportError, match="register_buffer"):
        export(model, X)


def methods(**functions):
    total = torch.zeros(4)
    return {n: torch.export.export(Wrap(f, total=total), (X,)) for n, f in functions.items()}


def add(self, x):
    return self.total.add_(x) * 2


def read(self, x):
    return self.total + x


def add_on_the_cpu(self, x):
    return self.total.sin_().sin()


def read_on_the_cpu(self, x):
    return self.total.sin()


@pytest.mark.parametrize(
    ("first", "second"),
    [(add, read_on_the_cpu), (add_on_the_cpu, read), (add_on_the_cpu, read_on_the_cpu)],
)
def test_a_method_on_the_cpu_never_gets_its_own_copy_of_shared_state(first, second):
    with pytest.raises(ExportError, match=r"'total' would .* not share it"):
        vkdelegate.export(methods(first=first, second=second), block=["sin", "alias_copy"])


def test_a_partitioner_compares_only_the_methods_of_one_file():
    partitioner = vkdelegate.VulkanPartitioner(block="sin")
    for function in (add, read_on_the_cpu):
        to_edge(methods(forward=function)).to_backend(partitioner)
    with pytest.raises(ExportError, match="not share it"):
        to_edge(methods(read=read_on_the_cpu, add=add)).to_backend(partitioner)


def test_buffers_that_share_memory_must_not_change():
    def function(self, x):
        self.keys.add_(x)
        return self.other.sum(0) + self.keys

    both = torch.zeros(4, 2)
    with pytest.raises(ExportError, match="share memory"):
        export(Wrap(function, keys=both[:, 0], other=both.T), X)
    programs = {
        "add": torch.export.export(Wrap(add, total=both[:, 0]), (X,)),
        "read": torch.export.export(Wrap(lambda self: self.all * 2, all=both), ()),
    }
    with pytest.raises(ExportError, match="'total' and 'all' share memory"):
        vkdelegate.export(programs)


@pytest.mark.parametrize("name", ["x" * 300 + ".pte", "x" * 300 + "/model.pte", "a\0b.pte"])
def test_a_name_that_no_file_can_have(name, tmp_path):
    with pytest.raises(ExportError, match="Cannot write"):
        vkdelegate.export(nn.ReLU(), X, f"{tmp_path}/{name}")


def test_keyword_inputs_must_be_a_dict():
    with pytest.raises(ExportError, match="kwargs must be a dict"):
        vkdelegate.export(nn.ReLU(), X, kwargs=3)


def test_a_bug_in_a_lowering_is_no_reason_to_use_the_cpu(monkeypatch):
    buggy = replace(OPERATORS["aten.relu"], lower=lambda builder, x: {}[x.rank])
    monkeypatch.setitem(OPERATORS, "aten.relu", buggy)
    with pytest.raises(InternalError, match=r"trying aten\.relu.*KeyError"):
        export(nn.ReLU(), X)

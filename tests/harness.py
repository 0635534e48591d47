"""Compares a PyTorch function with its run on the GPU.

Exporting takes half a second, so operator tests record the plain graph from an eager run instead.
"""

import numpy as np
import torch
from torch._decomp import core_aten_decompositions
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref, Role, Value
from vkdelegate.ops import OPERATORS
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device

DECOMPOSITIONS = core_aten_decompositions()
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
HALF_PRECISION_TOLERANCE = 4e-3


def dtype_of(dtype):
    return DType[str(dtype).removeprefix("torch.").upper()]


def to_array(tensor):
    tensor = tensor.detach()
    return tensor.view(torch.uint16).numpy() if tensor.dtype is torch.bfloat16 else tensor.numpy()


def to_tensor(array):
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def rand(*shape, dtype=torch.float32):
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(0 if dtype is torch.uint8 else -100, 100, shape, dtype=dtype)


class Recorder(TorchDispatchMode):
    """Tensors that are neither inputs nor results become constants."""

    def __init__(self, inputs, half, fast=False):
        super().__init__()
        self.graph, self.data, self.half, self.fast = Graph(), {}, half, fast
        self.known, self.alive = {}, []
        self.graph.inputs = [self.define(tensor) for tensor in inputs]

    def define(self, tensor, **fields):
        value = Value(
            f"v{len(self.graph.values)}", dtype_of(tensor.dtype), tuple(tensor.shape), **fields
        )
        self.known[id(tensor)] = self.graph.add_value(value)
        self.alive.append(tensor)
        return self.known[id(tensor)]

    def index(self, tensor):
        if id(tensor) not in self.known:
            narrow = self.half and tensor.dtype is torch.float32 and tensor.dim() > 1
            key = str(len(self.data))
            self.data[key] = memoryview(to_array(tensor.half() if narrow else tensor).tobytes())
            self.define(
                tensor, role=Role.CONSTANT, data_key=key, stored=DType.FLOAT16 if narrow else None
            )
        return self.known[id(tensor)]

    def argument(self, value, schema_type=""):
        if isinstance(value, torch.Tensor):
            return Ref(self.index(value))
        if isinstance(value, list | tuple):
            return tuple(self.argument(item) for item in value)
        if "ScalarType" in schema_type:  # how schemas spell these defaults
            value = {4: torch.int64, 6: torch.float32}.get(value, value)
        if isinstance(value, torch.dtype):
            return dtype_of(value)
        foreign = isinstance(value, torch.layout | torch.device | torch.memory_format)
        return (
            None if foreign or "MemoryFormat" in schema_type or "Layout" in schema_type else value
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = str(func).removesuffix(".default")
        if func is torch.ops.aten.lift_fresh.default:
            return args[0]
        if name == "aten.batch_norm" and not args[5]:  # eager picks a form that export never gives
            with self:
                return torch.ops.aten._native_batch_norm_legit_no_training(*args[:5], *args[6:8])[0]
        if name not in OPERATORS:
            return self.decompose(func, name, args, kwargs)
        given = (
            dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        )
        arguments = tuple(
            self.argument(given.get(each.name, each.default_value), str(each.real_type))
            for each in func._schema.arguments
        )
        results = func(*args, **kwargs)
        outputs = tuple(self.define(tensor) for tensor in pytree.tree_leaves(results))
        self.graph.nodes.append(
            Node(name, arguments, outputs, layer=name, half=self.half, fast=self.fast)
        )
        return results

    def decompose(self, func, name, args, kwargs):
        with self:
            if func in DECOMPOSITIONS:
                return DECOMPOSITIONS[func](*args, **kwargs)
            results = func.decompose(*args, **kwargs)
            if results is not NotImplemented:
                return results
            packet = func.overloadpacket.__name__
            assert packet.endswith("_"), f"{name} is not in the operator table"
            # In place: the same object stands for the new value. Views of it are not followed.
            updated = getattr(getattr(torch.ops.aten, packet[:-1]), func._overloadname)(
                *args, **kwargs
            )
        self.known[id(args[0])] = self.known[id(updated)]
        return func(*args, **kwargs)


def record(function, inputs, half=False, fast=False):
    """A delegate that computes `function`."""
    with torch.inference_mode(), Recorder(inputs, half, fast) as recorder:
        results = pytree.tree_leaves(function(*inputs))
    recorder.graph.outputs = [recorder.index(result) for result in results]
    return Delegate(recorder.graph, Weights(open_device(), recorder.data))


def assert_matches(actual, expected, tolerance=None):
    """Floats agree within `tolerance` of the largest finite magnitude; all else exactly."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not expected.is_floating_point():
        tolerance, scale = 0, 0
    else:
        tolerance = TOLERANCES[expected.dtype] if tolerance is None else tolerance
        finite = expected[expected.isfinite()]
        scale = float(finite.abs().max()) if finite.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def check(function, *inputs, half=False, fast=False, tolerance=None):
    """Asserts that the GPU agrees with eager PyTorch. Returns the names of the kernels that ran."""
    with torch.no_grad():
        expected = pytree.tree_leaves(function(*[tensor.clone() for tensor in inputs]))
    arrays = [to_array(tensor).copy() for tensor in inputs]
    delegate = record(function, inputs, half, fast)
    if half and tolerance is None:
        tolerance = HALF_PRECISION_TOLERANCE
    for actual, wanted in zip(delegate.run(arrays), expected, strict=True):
        assert_matches(to_tensor(actual), wanted, tolerance)
    return [dispatch.kernel for dispatch in delegate.plan(arrays).executable.dispatches]

"""Runs PyTorch models on any Vulkan GPU, as an ExecuTorch delegate.

vkdelegate.export(module, example_inputs, "model.pte")
model = vkdelegate.load("model.pte")
result = model(x)
"""

import importlib
from typing import TYPE_CHECKING

from vkdelegate import errors
from vkdelegate.errors import (
    DeviceError,
    DeviceLostError,
    Error,
    ExportError,
    FormatError,
    InputError,
    InternalError,
    OutOfMemoryError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from vkdelegate.api.generation import generate
    from vkdelegate.api.model import Model, load
    from vkdelegate.backend.mxfp4 import mxfp4_matmul, quantize_mxfp4
    from vkdelegate.bridge import register
    from vkdelegate.huggingface.causal import export_causal_lm
    from vkdelegate.huggingface.hub.pretrained import from_pretrained
    from vkdelegate.huggingface.seq2seq.export import export_seq2seq_lm
    from vkdelegate.partitioner import VulkanPartitioner
    from vkdelegate.pytorch.export import export
    from vkdelegate.pytorch.verify import verify
    from vkdelegate.runtime.device_tensor import DeviceTensor

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "DeviceLostError",
    "DeviceTensor",
    "Error",
    "ExportError",
    "FormatError",
    "InputError",
    "InternalError",
    "Model",
    "OutOfMemoryError",
    "UnsupportedError",
    "VulkanPartitioner",
    "export",
    "export_causal_lm",
    "export_seq2seq_lm",
    "from_pretrained",
    "generate",
    "load",
    "mxfp4_matmul",
    "quantize_mxfp4",
    "register",
    "verify",
]

# Imported on first use: running a file needs no torch, and exporting one needs no Vulkan.
_HOMES = {
    "DeviceTensor": "vkdelegate.runtime.device_tensor",
    "Model": "vkdelegate.api.model",
    "VulkanPartitioner": "vkdelegate.partitioner",
    "export": "vkdelegate.pytorch.export",
    "export_causal_lm": "vkdelegate.huggingface.causal",
    "export_seq2seq_lm": "vkdelegate.huggingface.seq2seq.export",
    "from_pretrained": "vkdelegate.huggingface.hub.pretrained",
    "generate": "vkdelegate.api.generation",
    "load": "vkdelegate.api.model",
    "mxfp4_matmul": "vkdelegate.backend.mxfp4",
    "quantize_mxfp4": "vkdelegate.backend.mxfp4",
    "register": "vkdelegate.bridge",
    "verify": "vkdelegate.pytorch.verify",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'vkdelegate' has no attribute {name!r}")
        extra = "hub" if name == "from_pretrained" else "export"
        with errors.needing_extras(f"vkdelegate.{name}", extra):
            home = importlib.import_module(_HOMES[name])
        globals()[name] = getattr(home, name)
        return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)

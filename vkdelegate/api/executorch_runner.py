"""Runs, in ExecuTorch's runtime, the methods that `load` cannot run by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vkdelegate.api.model_file import ModelFile
from vkdelegate.bridge import backend, build
from vkdelegate.errors import Error, InputError, UnsupportedError
from vkdelegate.format import pte
from vkdelegate.runtime import conversion

if TYPE_CHECKING:
    from vkdelegate.runtime.weights import Weights

_FOREIGN_TENSOR = "tensor does not have a device"  # what it makes of another torch's tensors


class NativeProgram:
    """A file inside ExecuTorch's runtime, with our delegates on the given weights."""

    def __init__(self, file: ModelFile, weights: Weights) -> None:
        self._file = file
        self._weights = weights
        file.source.check_unchanged()
        self._bytes = bytes(file.source.data)  # not the path, which may later name another file
        self._programs: dict[str | None, Any] = {}

    def runner(self, plan: pte.Method, operators: list[str], needs_bridge: bool) -> NativeRunner:
        try:
            build.import_runtime()
            if needs_bridge:
                backend.install()
            self._method(plan)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{self._file.source.name} runs {', '.join(operators)} outside the GPU delegate, "
                f"which takes ExecuTorch's runtime. {error}"
            ) from error
        return NativeRunner(self, plan)

    def execute(self, plan: pte.Method, inputs: list[Any]) -> Sequence[Any]:
        method = self._method(plan)
        try:
            with backend.calling(self._weights):
                results: Sequence[Any] = method.execute(inputs)
                return results
        except Error:
            raise
        except Exception as error:
            if _FOREIGN_TENSOR in str(error):
                raise UnsupportedError(
                    "ExecuTorch's runtime was built for another release of torch. Install the one "
                    "that goes with your executorch: torch 2.13 for 1.5.1, or 2.15 for 1.6.0."
                ) from error
            raise InputError(
                f"ExecuTorch's runtime failed on these inputs: {error}. "
                "Its own message, on standard error, has the cause."
            ) from error

    def reset_state(self) -> None:
        self._programs.clear()  # loading again is the only way to reset ExecuTorch's buffers

    def close(self) -> None:
        self._programs.clear()

    def _method(self, plan: pte.Method) -> Any:
        from executorch.runtime import Runtime

        file, key = self._file, _program_key(plan)
        try:
            with backend.calling(self._weights):
                if key not in self._programs:
                    paths = [source.path for source in file.data_sources if source.path]
                    self._programs[key] = Runtime.get().load_program(
                        self._bytes, data_path=paths[0] if paths else None
                    )
                return self._programs[key].load_method(plan.name)
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"ExecuTorch's runtime could not load the method {plan.name!r}: {error}. "
                "Its own message, on standard error, names the kernel or backend that it lacks."
            ) from error


@dataclass(frozen=True)
class NativeRunner:
    program: NativeProgram
    plan: pte.Method

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        specs = [self.plan.values[index] for index in self.plan.inputs]
        results = self.program.execute(self.plan, list(map(_to_native, inputs, specs)))
        return [
            conversion.unwrap(result, "A result")[0].copy()
            if conversion.is_torch(result)
            else result
            for result in results
        ]


def _program_key(plan: pte.Method) -> str | None:
    """The methods of one loaded program overwrite each other's buffers, unless they share them."""
    return None if plan.shares_buffers else plan.name


def _to_native(value: Any, spec: pte.Value) -> Any:
    """A private copy of an input, laid out as the program expects."""
    if not isinstance(spec, pte.Tensor):
        return value
    if any(size > planned for size, planned in zip(value.shape, spec.shape)):
        raise InputError(
            f"ExecuTorch planned memory for an input of at most {list(spec.shape)}, but got "
            f"{list(value.shape)}. Export the model with a larger `max` in its `dynamic_shapes`."
        )
    array = conversion.on_host(value)
    copy = pte.arrange(np.empty(array.size, array.dtype), array.shape, spec.dim_order)
    copy[...] = array
    return conversion.to_torch(copy, spec.dtype)

"""`load` and `Model`: the public way to run a file."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.api.method import LoadedMethod, to_device
from vkdelegate.api.model_file import ModelFile
from vkdelegate.errors import only_our_errors, plain
from vkdelegate.format.source import PathOrBytes
from vkdelegate.format.target import Target
from vkdelegate.runtime.device_tensor import DeviceTensor

if TYPE_CHECKING:
    from vkdelegate.runtime.weights import SharedWeights


@only_our_errors("loading the model")
def load(
    source: PathOrBytes,
    *,
    device: int | str | None = None,
    method: str | None = None,
    data: PathOrBytes | Sequence[PathOrBytes] | None = None,
    verify_weights: bool = False,
    seed: int | None = None,
) -> Model:
    """Loads an ExecuTorch program onto a Vulkan device.

    Args:
        source: the path of a .pte file, or its bytes.
        device: an index, or part of a name, as `vkdelegate devices` lists them. By default
            `VKDELEGATE_DEVICE`, or else the best one.
        method: the method that calling the model runs. By default `forward`, or the only one.
        data: the .ptd file or files that hold its weights. By default, if the program lacks any
            weights, the .ptd of the same name beside it.
        verify_weights: whether to check every weight against its checksum, which reads them twice.
        seed: where the model's random numbers start. By default `VKDELEGATE_SEED`, or else a new
            seed for each load.
    """
    several: Any = data if isinstance(data, (list, tuple)) else [] if data is None else [data]
    return open_model(ModelFile(source, several, verify_weights), device, method, seed=seed)


load.__module__ = "vkdelegate"  # pickles name it, and only the public name is sure to stay


def open_model(
    file: ModelFile,
    device: int | str | None,
    method: str | None,
    shared: SharedWeights | None = None,
    target: Target | None = None,
    seed: int | None = None,
) -> Model:
    """`target` replaces the device's own, and may ask for no feature that the device lacks."""
    loaded = LoadedFile(file, device, shared, target, seed=seed)
    try:
        return Model(loaded, loaded.method(method))
    except BaseException:
        loaded.close()
        raise


class Model:
    """One method of a loaded program. Made by `vkdelegate.load`, and safe to call from threads."""

    def __init__(self, loaded: LoadedFile, method: LoadedMethod) -> None:
        self._loaded = loaded
        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the method on arguments of the structure that it was exported with.

        Results are `DeviceTensor`s if any input is one, else torch tensors if any input is one,
        else NumPy arrays. They belong to the caller: no later call changes them.
        """
        return self._method.call(args, kwargs)

    @property
    def device(self) -> str:
        """The name of the device that the model runs on."""
        return self._loaded.device.name

    @property
    def methods(self) -> tuple[str, ...]:
        """The names of all the program's methods."""
        return tuple(self._loaded.file.methods)

    @property
    def files(self) -> Mapping[str, bytes]:
        """What the program carries beside the model, by name, such as its tokenizer."""
        return self._loaded.file.files

    @only_our_errors("loading a method")
    def method(self, name: str) -> Model:
        """Another method of the same program. It shares this one's weights, state and lifetime."""
        return Model(self._loaded, self._loaded.method(name))

    @only_our_errors("resetting the state")
    def reset_state(self) -> None:
        """Gives every mutable buffer its contents at export, and starts the random numbers over."""
        self._loaded.reset_state()

    @only_our_errors("copying a tensor to the device")
    def to_device(self, value: Any) -> DeviceTensor:
        """Copies an array or a torch tensor to the model's device. float64 becomes float32."""
        return to_device(self._loaded.device, value)

    @only_our_errors("closing the model")
    def close(self) -> None:
        """Frees the program's memory now, for all of its methods. Results stay valid."""
        if not sys.is_finalizing():  # a daemon thread may have been stopped in mid-call
            self._loaded.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @only_our_errors("pickling the model")
    def __reduce__(self) -> tuple[Callable[..., Model], tuple[str | bytes]]:
        """A copy loads the same files again, and starts from the state that they hold."""
        file = self._loaded.file
        reload = functools.partial(
            load,
            device=self._loaded.selector,
            method=self._method.signature.name,
            seed=self._loaded.seed,
            data=[source.reference() for source in file.data_sources],
        )
        return reload, (file.source.reference(),)

    def __repr__(self) -> str:
        return plain(f"<vkdelegate.Model {self._method.signature.describe()} on {self.device}>")

"""Between the caller's arrays and tensors, and the exact element types that a method takes.

Element types go by name here, because a method may also use ones that only the CPU has. torch is
never imported: whoever passes a torch tensor has imported it already.
"""

from __future__ import annotations

import sys
from typing import Any, TypeAlias, TypeVar

import numpy as np

from vkdelegate.errors import Error, InputError
from vkdelegate.format.pte import storage_type
from vkdelegate.runtime.device_tensor import DeviceTensor

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
_Value = TypeVar("_Value")


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_array(value: Any, dtype: str, what: str) -> Array:
    """`value` as an array of `dtype`, with bfloat16 as its bits.

    Floats of another width are rounded, as are complex numbers.
    Integers and bools convert only if no element changes.
    Between floats and integers nothing converts: that is nearly always a mixed-up argument.
    """
    array, found = unwrap(value, what)
    array = with_plain_bools(array)
    if found == dtype and array.dtype.isnative:
        return array
    if found == "bfloat16":
        array = widen_bfloat16(array)
    is_literal = isinstance(value, (int, float, list, tuple))  # these have no type of their own
    is_complex = "complex" in dtype
    if array.dtype.kind not in ("biufc" if is_complex else "biuf"):
        raise InputError(f"{what} must be {dtype}, but got {found}.")
    kinds = "c" if is_complex else "f" if "float" in dtype else "biu"
    if array.dtype.kind not in kinds and not is_literal:
        raise InputError(f"{what} must be {dtype}, but got {found}. Convert it if that is meant.")
    converted, lost = cast(array, dtype)
    if lost.size:
        raise InputError(
            f"{what} must be {dtype}, but got {found} with the value {lost[0]}, "
            f"which {dtype} cannot hold."
        )
    return converted


def cast(array: Array, dtype: str) -> tuple[Array, Array]:
    """`array` as `dtype`, and those of its elements that changed by more than rounding."""
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            converted = _narrow_to_bfloat16(array)
            values = widen_bfloat16(converted)
        else:
            converted = values = array.astype(dtype)
        if "float" in dtype or "complex" in dtype:
            changed = np.isinf(values) & ~np.isinf(array)
        else:
            changed = (values.astype(array.dtype) != array) | ((values < 0) != (array < 0))
    return converted, array[changed]


def with_plain_bools(value: _Value) -> _Value:
    """Any byte but 0 is true, and Pillow's masks hold 255. Shaders count on 0 and 1."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "b":
        return value.view(np.uint8).astype(bool)  # type: ignore[return-value]
    return value


def unwrap(value: Any, what: str) -> tuple[Array, str]:
    """The elements of `value`, shared where possible, and the name of their type."""
    try:
        if isinstance(value, np.ndarray):
            array = np.asarray(value)
        elif is_torch(value):
            torch = sys.modules["torch"]
            if value.dtype is torch.bfloat16:
                return value.detach().view(torch.int16).numpy(force=True).view("uint16"), "bfloat16"
            array = value.numpy(force=True)
        elif isinstance(value, (int, float, list, tuple)) or hasattr(value, "__array__"):
            array = np.asarray(value)
        else:
            raise InputError(
                f"{what} must be a NumPy array, a torch tensor or a DeviceTensor, "
                f"but got {type(value).__name__}."
            )
    except (Error, MemoryError):
        raise
    except Exception as error:  # the value's own code runs here
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    name = _NAMES.get(array.dtype) or array.dtype.name
    return (array.view("uint16") if name == "bfloat16" else array), name  # as ml_dtypes has it


def to_numpy(array: Array, dtype: str) -> Array:
    """A result as NumPy users get it: bfloat16 widens, exactly, to float32."""
    return widen_bfloat16(array) if dtype == "bfloat16" else array


def to_torch(array: Array, dtype: str) -> Any:
    torch = sys.modules["torch"]
    if dtype == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_host(value: Any) -> Any:
    """A device tensor's elements in their own type, with bfloat16 as its bits; else `value`."""
    if not isinstance(value, DeviceTensor):
        return value
    dtype, array = str(value._dtype), value.numpy()
    return array if array.dtype == storage_type(dtype) else to_array(array, dtype, "A tensor")


def widen_bfloat16(bits: Array) -> Array:
    words = bits.astype("uint32")
    words <<= 16
    return words.view("float32")


def _narrow_to_bfloat16(array: Array) -> Array:
    """Rounds to the nearest bfloat16, ties to even."""
    floats = array.astype("float32")
    words = floats.view("uint32")
    rounded = (words + np.uint32(0x7FFF) + ((words >> 16) & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype("uint16")


# `dtype.name` takes microseconds to compute.
_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhiqefd"}

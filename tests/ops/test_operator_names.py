import torch

from vkdelegate.ops import OPERATORS


def test_every_aten_name_is_an_overload():
    """A misspelt name would be listed in the manual and never be called."""
    for name in OPERATORS:
        namespace, packet, *overload = name.split(".")
        if namespace == "aten":
            overloads = getattr(torch.ops.aten, packet).overloads()
            assert overload != ["default"], f"Register {name} without `.default`."
            assert (overload or ["default"])[0] in overloads, f"{name} is none of {overloads}."

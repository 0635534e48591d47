"""The patches of torch that branches and loops need. See compat.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._guards import detect_fake_mode

from vkdelegate.pytorch.compat import _patched


def tracing_bodies(model: torch.nn.Module) -> AbstractContextManager[object]:
    """With gradients, torch lets no body change a buffer, and fails on some that are nested."""

    def for_inference(environment: Callable[[], Any]) -> Callable[[], Any]:
        @contextmanager
        def enter() -> Iterator[Any]:
            for layer in model.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer._update_flat_weights()  # inside a body, that counts as a side effect
            with _with_own_sizes(), _without_gradients(), environment() as backend:
                yield backend

        return enter

    return _patched({"torch._higher_order_ops.utils.setup_compilation_env": for_inference})


@contextmanager
def _with_own_sizes() -> Iterator[None]:
    """A mask remembers its count's symbol, so what a body assumes of that would hold outside it."""
    mode, outside = detect_fake_mode(), dict[int, tuple[Any, dict[str, Any]]]()

    def forgetting(recall: Callable[..., Any]) -> Callable[..., Any]:
        def recall_inside(memo: Any, tensor: Any, *owner: Any) -> Any:
            if mode and getattr(tensor, "fake_mode", None) is mode and id(tensor) not in outside:
                memos = {name: each for name, each in vars(tensor).items() if "_memo" in name}
                outside[id(tensor)] = tensor, memos
                vars(tensor).update(dict.fromkeys(memos))
            return recall(memo, tensor, *owner)

        return recall_inside

    with _patched({"torch._subclasses.fake_tensor.SymNumberMemoDescriptor.__get__": forgetting}):
        yield
    for tensor, memos in outside.values():
        vars(tensor).update(memos)


@contextmanager
def _without_gradients() -> Iterator[None]:
    """A trace would record `no_grad`, and then fail on a nested body."""

    def set_unseen(enabled: bool) -> None:
        with torch._C.DisableTorchFunction():
            torch.set_grad_enabled(enabled)

    was_enabled = torch.is_grad_enabled()
    set_unseen(False)
    try:
        yield
    finally:
        set_unseen(was_enabled)

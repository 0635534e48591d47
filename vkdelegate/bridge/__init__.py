"""Lets ExecuTorch's own runtime run our delegates, beside its other backends and kernels."""

from vkdelegate.errors import only_our_errors


@only_our_errors("joining ExecuTorch's runtime")
def register() -> None:
    """Makes `executorch.runtime.Runtime` able to run programs that hold vkdelegate's delegates.

    The first call on a machine compiles a small C++ file. Further calls do nothing.
    """
    from vkdelegate.bridge.backend import install

    install()

"""The CPU kernels. Their C++ sources are in csrc/, and they link nothing of torch's."""

from .backend import NativeBackend

__all__ = ["NativeBackend"]

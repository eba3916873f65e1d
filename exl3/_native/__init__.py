"""The CPU kernels. Their C++ sources are in csrc/, and they link nothing of torch's."""

from ._backend import NativeBackend

__all__ = ["NativeBackend"]

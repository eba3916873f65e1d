"""Matrix products as Triton kernels. They need no CUDA toolkit, and give a row the same bits in any batch."""

from .backend import TritonBackend
from .check import check_decoders

__all__ = ["TritonBackend", "check_decoders"]

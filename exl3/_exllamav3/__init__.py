"""Matrix products on exllamav3's CUDA kernels, where they apply, and on our Triton kernels elsewhere."""

from ._backend import Exllamav3Backend
from ._extension import extension_is_built
from ._measured import MeasuredBackend

__all__ = ["Exllamav3Backend", "MeasuredBackend", "extension_is_built"]

"""Matrix products on exllamav3's CUDA kernels, where they apply, and on our Triton kernels elsewhere."""

from .backend import Exllamav3Backend
from .extension import extension_is_built
from .measured import MeasuredBackend

__all__ = ["Exllamav3Backend", "MeasuredBackend", "extension_is_built"]

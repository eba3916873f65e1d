"""The EXL3 weight format: products straight from the packed bits, and a quantiser."""

from .linear import Exl3Linear

__all__ = ["Exl3Linear"]

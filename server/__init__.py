"""The sidecar: serves a drafter to engines, as CONTRACT.md specifies."""

from .faults import DeviceFault
from .server import Server

__all__ = ["DeviceFault", "Server"]

"""The sidecar: serves a drafter to engines, as CONTRACT.md specifies."""

from ._faults import DeviceFault
from ._server import Server

__all__ = ["DeviceFault", "Server"]

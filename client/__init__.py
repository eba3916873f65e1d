"""The client of a DSpark sidecar. It never imports torch."""

from ._client import Client, Pending
from ._protocol import Limits, ServerInfo, Status
from ._steps import Draft, Step

__all__ = ["Client", "Draft", "Limits", "Pending", "ServerInfo", "Status", "Step"]

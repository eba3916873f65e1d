"""The client of a DSpark sidecar. It never imports torch."""

from ._client import Client, Pending
from ._protocol import Limits, ServerInfo, Status
from ._steps import Draft, DraftSampling, Step

__all__ = ["Client", "Draft", "DraftSampling", "Limits", "Pending", "ServerInfo", "Status", "Step"]

"""The client of a DSpark sidecar. It never imports torch."""

from ..protocol.arguments import DraftSampling
from ..protocol.info import Limits, ServerInfo
from ..protocol.statuses import Status
from .client import Client, Pending
from .steps import Draft, Step

__all__ = ["Client", "Draft", "DraftSampling", "Limits", "Pending", "ServerInfo", "Status", "Step"]

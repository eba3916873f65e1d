"""The drafter in process: checkpoints, windows and graph replay."""

from ..protocol.arguments import DraftSampling
from ..protocol.info import DrafterInfo
from .drafter import Drafter
from .errors import CheckpointError, SelfCheckError
from .runtime.output import DraftOutput
from .runtime.pages import Page, Pages

__all__ = [
    "CheckpointError",
    "DraftOutput",
    "DraftSampling",
    "Drafter",
    "DrafterInfo",
    "Page",
    "Pages",
    "SelfCheckError",
]

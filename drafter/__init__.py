"""The drafter in process: checkpoints, windows and graph replay."""

from ..protocol.arguments import DraftSampling
from ..protocol.info import DrafterInfo
from ._drafter import Drafter
from ._output import DraftOutput
from .errors import CheckpointError, SelfCheckError

__all__ = ["CheckpointError", "DraftOutput", "DraftSampling", "Drafter", "DrafterInfo", "SelfCheckError"]

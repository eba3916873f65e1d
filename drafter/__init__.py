"""The drafter in process: checkpoints, windows and graph replay."""

from ._buffers import DraftOutput
from ._drafter import Drafter
from ._errors import CheckpointError, SelfCheckError
from ._info import DrafterInfo

__all__ = ["CheckpointError", "DraftOutput", "Drafter", "DrafterInfo", "SelfCheckError"]

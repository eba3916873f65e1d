"""The drafter in process: checkpoints, windows and graph replay."""

from ._drafter import Drafter
from ._errors import CheckpointError, SelfCheckError
from ._info import DrafterInfo
from ._output import DraftOutput
from ._sampling import DraftSampling

__all__ = ["CheckpointError", "DraftOutput", "DraftSampling", "Drafter", "DrafterInfo", "SelfCheckError"]

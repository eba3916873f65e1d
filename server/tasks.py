"""What admission hands to the drafter's rounds."""

import numpy as np
from msgspec import Struct

from ..protocol.arguments import DraftSampling
from ..protocol.messages import Result
from .sessions import QueuedStep, Request, Session


class Task(Struct, eq=False):
    """An applied entry, until the drafter has seen it. Its rows end at position `stop`."""

    session: Session
    request: Request
    step: QueuedStep
    result: Result
    resets: bool  # the drafter sees only rows, so it can't know of an entry that rewinds or jumps with none
    bits: np.ndarray  # [any, width]; the entries of a step in shared memory have the same array
    dtype: str
    first_row: int
    rows: int
    stop: int
    anchor: int | None
    sampling: DraftSampling | None
    keys: bytes | None  # of its rows, for the prefix cache

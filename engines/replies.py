"""What a round has from the sidecar: its answer, or the reason why it was not asked."""

from dataclasses import dataclass
from typing import ClassVar

from ..client import Draft


@dataclass(frozen=True)
class Unasked:
    """Reads like a `Draft` with no drafts, whose status is the engine's own."""

    status: str
    ids: ClassVar[tuple[int, ...]] = ()
    confidences: ClassVar[tuple[float, ...]] = ()
    margins: ClassVar[tuple[float, ...]] = ()
    seconds: ClassVar[float] = 0.0


Reply = Draft | Unasked

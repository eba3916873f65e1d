"""The log's lines, as they are written and as they are read. docs/shadow.md specifies them.

Building a line checks no field's type or range; decoding one does.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from ...protocol.info import LEAST_TEMPERATURE, MOST_BIAS, MOST_TEMPERATURE

VERSION = 1
MAX_DRAFTS = 32
MOST_SECONDS = 1e6
DROPPED = "dropped"  # the status of a round that shadow mode had no time for

EndReason = Literal["stop", "length", "aborted"]
DraftSource = Literal["drafter", "lookup"]
Mode = Literal["shadow", "live"]
Seconds = Annotated[float, Meta(ge=0, le=MOST_SECONDS)]
Cost = Annotated[float, Meta(ge=1e-9, le=MOST_SECONDS)]
_Count = Annotated[int, Meta(ge=0, le=1 << 53)]
_Chance = Annotated[float, Meta(ge=0, le=1)]
_Margin = Annotated[float, Meta(ge=0)]
_Temperature = Annotated[float, Meta(ge=LEAST_TEMPERATURE, le=MOST_TEMPERATURE)]
_Bias = Annotated[float, Meta(ge=-MOST_BIAS, le=MOST_BIAS)]

# Any other key is left out of a line while it is None.
_WRITTEN_AS_NULL = {
    "run": ("target", "drafter", "block", "calibration", "calibration_biases"),
    "round": ("latency",),
}


class _Line(Struct, tag_field="type", gc=False):
    v: Annotated[int, Meta(ge=VERSION, le=VERSION)]
    run: str

    def as_fields(self) -> dict[str, Any]:
        fields = {"type": self.__struct_config__.tag, **structs.asdict(self)}
        nulls = _WRITTEN_AS_NULL.get(fields["type"], ())
        return {key: value for key, value in fields.items() if value is not None or key in nulls}


class RunLine(_Line, tag="run"):
    mode: Mode | None = None
    engine: str | None = None
    started: str | None = None
    target: str | None = None
    token_ids: bool | None = None
    drafter: str | None = None
    block: int | None = None
    calibration: tuple[_Temperature, ...] | None = None
    calibration_biases: tuple[_Bias, ...] | None = None
    fingerprint: str | None = None
    window: int | None = None
    window_is_limit: bool | None = None


class CostsLine(_Line, tag="costs"):
    verify_seconds: Annotated[list[Cost], Meta(min_length=1)]
    draft_seconds: Seconds | None = None
    plain_seconds: Cost | None = None
    context: int | float | None = None
    batched: bool | None = None


class RoundLine(_Line, tag="round"):
    request: str
    position: _Count
    status: Annotated[str, Meta(max_length=64)]
    latency: Seconds | None = None
    confidences: Annotated[tuple[_Chance, ...], Meta(max_length=MAX_DRAFTS)] = ()
    margins: tuple[_Margin, ...] = ()
    offered: _Count = 0
    accepted: _Count = 0
    temperature: float | None = None
    seconds: float | None = None
    drafts: Sequence[int] | None = None
    tokens: Sequence[int] | None = None
    drafter: str | None = None  # these two only if it is not the drafter of the run's latest `run` line
    fingerprint: str | None = None
    source: str | None = None
    batch: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None
    verified: DraftSource | None = None
    preferred: DraftSource | None = None  # in shadow mode, what would have been verified
    lookup_offered: Annotated[int, Meta(ge=0, le=MAX_DRAFTS)] | None = None
    lookup_accepted: _Count | None = None

    def __post_init__(self) -> None:
        if not self.accepted <= self.offered <= len(self.confidences):
            raise ValueError("more drafts are accepted than offered, or offered than made")
        if self.lookup_accepted and self.lookup_accepted > (self.lookup_offered or 0):
            raise ValueError("more copied drafts are accepted than offered")
        if self.margins and len(self.margins) != len(self.confidences):
            raise ValueError("the margins are not one for each draft")


class EndLine(_Line, tag="end"):
    request: str
    position: _Count
    reason: str | None = None


Line = RunLine | CostsLine | RoundLine | EndLine

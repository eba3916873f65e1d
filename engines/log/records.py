"""What one run of an engine puts in the acceptance log."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import structs

from ...client import Draft, ServerInfo
from ..costs import CostTable
from ..fit import served_drafts
from .file import AcceptanceLog
from .schema import VERSION, CostsLine, EndLine, EndReason, Mode, RoundLine, RunLine

_CALIBRATION = ("calibration", "calibration_biases")


class Unasked(NamedTuple):
    """Stands for the `Draft` of a round with no call. Its status is the engine's own."""

    status: str
    ids: Sequence[int] = ()
    confidences: Sequence[float] = ()
    margins: Sequence[float] = ()
    seconds: float = 0.0
    source: ServerInfo | None = None


Reply = Draft | Unasked


class RunRecords:
    """`block` is the drafts in a round, if the engine takes fewer than the sidecar makes."""

    def __init__(
        self, log: AcceptanceLog, mode: Mode, engine: str, target: str | None, block: int | None = None
    ) -> None:
        self._log, self._id, self._block = log, secrets.token_hex(4), block
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._run = RunLine(VERSION, self._id, mode, engine, started, target, bool(log.token_ids))
        self._info: ServerInfo | None = None  # whose line is the latest
        self._written: dict[tuple[str | None, str | None], RunLine] = {}  # the latest for each drafter
        log.write(self._run.as_fields())

    def follow(self, info: ServerInfo) -> None:
        """After each call: a sidecar may come back with other weights, or another calibration."""
        if info is not self._info:
            self._info = info
            if (run := self._line_for(info)) != self._run:
                self._run = self._written[run.drafter, run.fingerprint] = run
                self._log.write(run.as_fields())

    def costs(self, table: CostTable) -> None:
        self._log.write(CostsLine(VERSION, self._id, **table.as_fields()).as_fields())

    def round(
        self,
        request: str,
        position: int,
        reply: Reply,
        *,
        offered: int,
        accepted: int,
        tokens: Sequence[int],
        temperature: float,
        seconds: float | None = None,
    ) -> None:
        """`tokens` are those that followed the anchor."""
        line = RoundLine(
            VERSION,
            self._id,
            request,
            position,
            str(reply.status),
            latency=round(reply.seconds, 6) if reply.seconds else None,
            confidences=_short(reply.confidences),
            margins=_short(reply.margins),
            offered=offered,
            accepted=accepted,
            temperature=temperature or None,
            seconds=seconds and round(seconds, 6),
        )
        if (source := reply.source) and source is not self._info:
            if self._written.get((source.identity, source.fingerprint)) != (run := self._line_for(source)):
                self.follow(source)
            elif run != self._run:
                line.drafter, line.fingerprint = source.identity, source.fingerprint
        if self._log.token_ids:
            line.drafts, line.tokens = reply.ids, tokens
        self._log.write(line.as_fields())

    def end(self, request: str, position: int, reason: EndReason) -> None:
        self._log.write(EndLine(VERSION, self._id, request, position, reason).as_fields())

    def _line_for(self, info: ServerInfo) -> RunLine:
        block, fit = self._block or served_drafts(info), {name: getattr(info, name) for name in _CALIBRATION}
        return structs.replace(
            self._run, drafter=info.identity, fingerprint=info.fingerprint, block=block, **fit
        )


def _short(values: Sequence[float]) -> tuple[float, ...]:
    """Six digits halve a line, and lose nothing that a report could see."""
    return tuple(float(f"{value:.6g}") for value in values)

"""What one run of an engine puts in the acceptance log."""

import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from msgspec import structs

from ...client import Draft, ServerInfo
from ..costs import CostTable
from ..fit import served_drafts
from .file import AcceptanceLog
from .schema import VERSION, CostsLine, DraftSource, EndLine, EndReason, Mode, RoundLine, RunLine

_SERVED = ("calibration", "calibration_biases", "window", "window_is_limit")
LONGEST_SOURCE = 200  # characters


class Unasked(NamedTuple):
    """Stands for the `Draft` of a round with no call. Its status is the engine's own."""

    status: str
    ids: Sequence[int] = ()
    confidences: Sequence[float] = ()
    margins: Sequence[float] = ()
    seconds: float = 0.0
    source: ServerInfo | None = None
    candidate_ids: Sequence[Sequence[int]] = ()


Reply = Draft | Unasked


class Rival(NamedTuple):
    """How lookup would have fared in a shadow round."""

    preferred: DraftSource | None
    offered: int
    accepted: int


class _Held(NamedTuple):
    """A line that waits for the tokens that its unverified `drafts` guessed at, or for an earlier line."""

    line: RoundLine
    reply: Reply
    drafts: Sequence[int]
    followers: list[int]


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
        self._held: dict[str, deque[_Held]] = {}  # by request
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
        verified: DraftSource | None = None,
        source: str = "",
        batch: int = 1,
        rival: Rival | None = None,
    ) -> None:
        """`tokens` are those that followed the anchor. `offered` and `accepted` count what was `verified`.

        If that was a copy, the sidecar's drafts are scored against later rounds' tokens. Leaving them out
        would bias its figures, since it is passed over for being unsure or for disagreeing with the text.
        `source` is the prompt's label, and `batch` counts the requests that shared the call.
        """
        line = RoundLine(
            VERSION,
            self._id,
            request,
            position,
            str(reply.status),
            latency=round(reply.seconds, 6) if reply.seconds else None,
            confidences=_short(reply.confidences),
            margins=_short(reply.margins),
            temperature=temperature or None,
            seconds=seconds and round(seconds, 6),
            verified=verified,
            source=source[:LONGEST_SOURCE] or None,
            batch=batch if batch > 1 else None,
        )
        if rival:
            line.preferred, line.lookup_offered, line.lookup_accepted = rival
        if self._log.token_ids:
            line.drafts, line.tokens = reply.ids, tokens
        unverified: Sequence[int] = ()
        if verified == "lookup":
            line.lookup_offered, line.lookup_accepted = offered, accepted
            unverified = () if reply.candidate_ids else reply.ids  # a sampled draft's fate takes a draw
        else:
            line.offered, line.accepted = offered, accepted
        if not unverified and request not in self._held:
            self._write_round(line, reply)
            return
        held = self._held.setdefault(request, deque())
        held.append(_Held(line, reply, unverified, []))
        for each in held:
            if each.line.position + len(each.followers) == position:  # or else the engine skipped a round
                each.followers.extend(tokens)
        while held and held[0].line.position + len(held[0].drafts) <= position + len(tokens):
            self._settle(held.popleft())
        if not held:
            del self._held[request]

    def end(self, request: str, position: int, reason: EndReason) -> None:
        for each in self._held.pop(request, ()):
            self._settle(each)
        self._log.write(EndLine(VERSION, self._id, request, position, reason).as_fields())

    def _line_for(self, info: ServerInfo) -> RunLine:
        block, fit = self._block or served_drafts(info), {name: getattr(info, name) for name in _SERVED}
        return structs.replace(
            self._run, drafter=info.identity, fingerprint=info.fingerprint, block=block, **fit
        )

    def _settle(self, held: _Held) -> None:
        line, reply, drafts, followers = held
        if drafts:
            line.offered, line.accepted = min(len(drafts), len(followers)), shared_length(drafts, followers)
        self._write_round(line, reply)

    def _write_round(self, line: RoundLine, reply: Reply) -> None:
        if (source := reply.source) and source is not self._info:
            if self._written.get((source.identity, source.fingerprint)) != (run := self._line_for(source)):
                self.follow(source)
            elif run != self._run:
                line.drafter, line.fingerprint = source.identity, source.fingerprint
        self._log.write(line.as_fields())


def shared_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many leading tokens are the same."""
    return sum(takewhile(bool, map(eq, first, second)))


def _short(values: Sequence[float]) -> tuple[float, ...]:
    """Six digits halve a line, and lose nothing that a report could see."""
    return tuple(float(f"{value:.6g}") for value in values)

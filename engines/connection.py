"""An engine's conversation with the sidecar. Every engine, and shadow mode, holds it through this."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any

from ..client import Client, Draft, ServerInfo, Status, Step
from ..protocol.info import MOST_PADDING
from .fit import served_drafts
from .log.records import RunRecords

logger = logging.getLogger("dspark.engines")

HANDSHAKE_SECONDS = 2.0  # a round's deadline can be too short to connect in
_PAUSE_SECONDS = 10.0  # between warnings of one kind
_DRAFTED = (Status.OK, Status.PARTIAL)
_OUTAGES = (
    Status.TIMEOUT,
    Status.UNAVAILABLE,
    Status.WRONG_DRAFTER,
    Status.BAD_REPLY,
    Status.FAILED,
    Status.UNSUPPORTED_VERSION,
)


class Connection:
    """Shakes hands whenever the sidecar comes up, keeps out a drafter that doesn't fit, and logs outages.

    `check` raises ValueError for such a drafter. `records` follow the handshake, and `remark` is for
    `Outages`. The client stays the caller's to close.
    """

    def __init__(
        self,
        client: Client,
        check: Callable[[ServerInfo], None] | None = None,
        records: RunRecords | None = None,
        remark: str = "",
    ) -> None:
        self.client, self.outages = client, Outages(remark)
        self._check, self._records = check, records
        self.info: ServerInfo | None = None  # follows upgrades, which the client holds to the same taps
        self._most_drafts = 0  # the first drafter's, for which the engine may have sized its buffers
        self.untapped = Draft(Status.UNAVAILABLE, detail="no handshake yet")  # answers a step without taps

    def open(self, seconds: float = 0.0) -> None:
        """Gives the sidecar a moment to answer, or `seconds` if longer. Raises only what `check` does."""
        try:
            info = self.client.wait_ready(max(seconds, HANDSHAKE_SECONDS))
        except (TimeoutError, ConnectionError):
            return
        self._adopt(info)

    def poll(self) -> ServerInfo | None:
        """`info`, after looking for a late sidecar. It doesn't wait while the client knows of an outage."""
        try:
            if self.untapped.status is Status.UNAVAILABLE and (late := self.client.info):
                self._adopt(late)
        except Exception as error:  # the engine is decoding by now, and can do without drafts
            logger.error("%s", error, exc_info=not isinstance(error, ValueError))
        return self.info

    def draft(self, steps: Sequence[Step], **options: Any) -> list[Draft]:
        """A draft for each step, from one call. `options` are `Client.step`'s, but for `depth`.

        Until `info` is set nothing says which layers to tap, so a step's taps may be None.
        """
        info = self.poll()
        drafts = [self.untapped] * len(steps)
        if info and (tapped := {index: step for index, step in enumerate(steps) if step.taps is not None}):
            answers = self.client.step([_without_padding(step, info) for step in tapped.values()], **options)
            for index, answer in zip(tapped, answers, strict=True):
                drafts[index] = _cut(answer, self._most_drafts)
            self.info = self.client.info
            if self._records and self.info:
                self._records.follow(self.info)
        asked = (each for step, each in zip(steps, drafts, strict=True) if step.anchor is not None)
        self.outages.follow(list(asked))
        return drafts

    def _adopt(self, info: ServerInfo) -> None:
        try:
            if self._check:
                self._check(info)
        except Exception as error:
            self.untapped = Draft(Status.WRONG_DRAFTER, detail=str(error))
            raise
        if self._records:
            self._records.follow(info)
        self.untapped = Draft(Status.CATCHING_UP, detail="its last pass ran before the handshake")
        self.info, self._most_drafts = info, served_drafts(info)


def _cut(draft: Draft, count: int) -> Draft:
    if len(draft.ids) > count:
        del draft.ids[count:], draft.confidences[count:], draft.margins[count:]
        del draft.candidate_ids[count:], draft.candidate_probabilities[count:]
    return draft


def _without_padding(step: Step, info: ServerInfo) -> Step:
    """A target may pick a padding row, which the drafter lacks. Any anchor keeps the window unbroken."""
    is_padding = step.anchor is not None and 0 <= step.anchor - info.vocab_size < MOST_PADDING
    return replace(step, anchor=info.vocab_size - 1) if is_padding else step


class Outages:
    """Tells the log why rounds get no drafts, without flooding it. `remark` ends an outage's warning."""

    def __init__(self, remark: str = "", clock: Callable[[], float] = monotonic) -> None:
        self._remark, self._clock = remark, clock
        self._warn_at: dict[Status, float] = {}
        self._since: float | None = None  # the start of a logged one
        self._lost = 0  # rounds since then
        self._has_failed = False

    def follow(self, drafts: Sequence[Draft]) -> None:
        """Takes a call's answers, which may begin an outage or end it."""
        if self._since is not None and drafts and not any(draft.status in _OUTAGES for draft in drafts):
            seconds, self._since = self._clock() - self._since, None
            logger.warning(
                "sidecar outage over after %.1f s and %d rounds without drafts", seconds, self._lost
            )
        for draft in drafts:
            if draft.status not in _DRAFTED:
                self.warn(draft)

    def warn(self, draft: Draft) -> None:
        """Takes one round's reason for having no drafts."""
        now, is_outage = self._clock(), draft.status in _OUTAGES
        if now >= self._warn_at.get(draft.status, -inf):
            self._warn_at[draft.status] = now + _PAUSE_SECONDS
            cause = f"{draft.status}: {draft.detail}" if draft.detail else str(draft.status)
            if is_outage:
                logger.warning("sidecar outage (%s). Decoding goes on without drafts%s", cause, self._remark)
            else:
                logger.warning("a request got no drafts from the sidecar (%s)", cause)
            if is_outage and self._since is None:
                self._since, self._lost = now, 0
        self._lost += is_outage

    @contextmanager
    def harmless(self, place: str) -> Iterator[None]:
        """Logs an exception in place of raising it, since the engine can do without drafts."""
        try:
            yield
        except Exception as error:
            self.failure(place, error)

    def failure(self, place: str, error: Exception) -> Draft:
        """The reason to give for an exception on the engine's side. Only the first shows its traceback."""
        logger.log(logging.DEBUG if self._has_failed else logging.ERROR, "drafting failed", exc_info=error)
        self._has_failed = True
        return Draft(Status.FAILED, detail=f"in {place}: {error!r}")

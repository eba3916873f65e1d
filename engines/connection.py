"""An engine's conversation with the sidecar. Every engine, and shadow mode, holds it through this."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..client import Client, Draft, ServerInfo, Status, Step
from .fit import served_depth
from .log.records import RunRecords
from .outages import Outages

logger = logging.getLogger("dspark.engines")

HANDSHAKE_SECONDS = 2.0  # a round's deadline can be too short to connect in


class Connection:
    """Shakes hands whenever the sidecar comes up, keeps out a drafter that doesn't fit, and logs outages.

    `check` raises ValueError for such a drafter. The client stays the caller's to close.
    """

    def __init__(
        self,
        client: Client,
        check: Callable[[ServerInfo], None] | None = None,
        records: RunRecords | None = None,
        outages: Outages | None = None,
    ) -> None:
        self.client, self.outages = client, outages or Outages()
        self._check, self._records = check, records
        self.info: ServerInfo | None = None  # once set it holds, since the client refuses another drafter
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
        """A draft for each step, from one call. `options` are `Client.step`'s, but for the depth.

        Until `info` is set nothing says which layers to tap, so a step's taps may be None.
        """
        info = self.poll()
        drafts = [self.untapped] * len(steps)
        if info and (tapped := {index: step for index, step in enumerate(steps) if step.taps is not None}):
            answers = self.client.step(list(tapped.values()), depth=served_depth(info), **options)
            for index, answer in zip(tapped, answers, strict=True):
                drafts[index] = answer
            if self._records and (latest := self.client.info):
                self._records.follow(latest)
        self.outages.follow(
            [each for step, each in zip(steps, drafts, strict=True) if step.anchor is not None]
        )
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
        self.info = info

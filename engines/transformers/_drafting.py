"""The engine's dealings with the sidecar. Nothing that happens here can cost a request a token."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from time import perf_counter
from typing import NamedTuple

import torch

from ...client import Client, Draft, ServerInfo, Status, Step
from .._fit import TargetShape, check_fit, served_depth
from .._verification import DraftDistribution
from ._request import Request

logger = logging.getLogger("dspark.engines")

_FIRST_HANDSHAKE_SECONDS = 1.0  # a round's deadline can be too short to connect in
_WARNING_PAUSE_SECONDS = 10.0


class Proposal(NamedTuple):
    drafts: Sequence[int] = ()
    sources: Sequence[DraftDistribution] = ()  # one for each draft, if they were sampled


class Drafting:
    def __init__(self, client: Client | None, target: TargetShape) -> None:
        """Refuses a drafter that doesn't fit, if its sidecar is up. If it comes up later, it goes unused."""
        self._client, self._target = client, target
        self._info: ServerInfo | None = None  # once set it holds, since the client refuses another drafter
        self._fault: str = "no_drafter" if client is None else Status.UNAVAILABLE  # while there is no info
        self._warned_at: dict[str, float] = {}
        self._announce_recovery = False
        if client is not None:
            with suppress(TimeoutError, ConnectionError):
                self._adopt(client.wait_ready(_FIRST_HANDSHAKE_SECONDS))

    def wanted_taps(self) -> tuple[tuple[int, ...], int]:
        """The layers to tap in the next pass, and how many of the latest rows the drafter can use."""
        return (self._info.tap_layers, self._info.window) if self._info else ((), 0)

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        """Each request's drafts, from one call. A request that gets none has the reason counted."""
        if self._client is None:
            return [self._no_drafts(request, self._fault) for request in requests]
        started = perf_counter()
        if self._info is None and self._fault == Status.UNAVAILABLE:
            self._look_for_sidecar(self._client)
        steps = {
            request: Step(
                request.id,
                request.taps,
                request.cache.length - len(request.taps),
                request.anchor,
                sampling=request.sampler.draft_sampling,
            )
            for request in requests
            if request.taps is not None
        }
        replies: dict[Request, Draft] = {}
        if steps and self._info:
            drafts = self._client.step(list(steps.values()), depth=served_depth(self._info))
            replies = dict(zip(steps, drafts, strict=True))
        waited = perf_counter() - started
        for request in requests:
            request.completion.draft_seconds.append(waited)
        return [self._drafts_of(request, replies.get(request)) for request in requests]

    def release(self, request: Request) -> None:
        if self._client is not None:
            self._client.release(request.id)

    def _adopt(self, info: ServerInfo) -> None:
        check_fit(info, self._target)
        self._info = info

    def _look_for_sidecar(self, client: Client) -> None:
        """Costs no wait while the client knows that the sidecar is down."""
        if info := client.info:
            try:
                self._adopt(info)
            except ValueError as error:
                self._fault = Status.WRONG_DRAFTER
                logger.error("%s", error)

    def _drafts_of(self, request: Request, reply: Draft | None) -> Proposal:
        if reply is None:  # the last pass ran before any handshake said which layers to tap
            return self._no_drafts(request, Status.CATCHING_UP if self._info else self._fault)
        if not reply.ids:
            return self._no_drafts(request, reply.status, reply.detail)
        if not all(0 <= draft < self._target.vocab_size for draft in chain(reply.ids, *reply.candidate_ids)):
            return self._no_drafts(request, Status.BAD_REPLY, "a draft is outside the target's vocabulary")
        request.completion.partial_rounds += reply.status == Status.PARTIAL
        if self._announce_recovery:
            self._announce_recovery = False
            logger.warning("the sidecar is drafting again")
        sources = zip(reply.candidate_ids, reply.candidate_probabilities, strict=True)
        return Proposal(reply.ids, [DraftDistribution(*map(torch.tensor, source)) for source in sources])

    def _no_drafts(self, request: Request, status: str, detail: str = "") -> Proposal:
        reason, counts = str(status), request.completion.rounds_without_drafts
        counts[reason] = counts.get(reason, 0) + 1
        due = perf_counter() >= self._warned_at.get(reason, -math.inf) + _WARNING_PAUSE_SECONDS
        if self._client is not None and due:
            self._warned_at[reason], self._announce_recovery = perf_counter(), True
            cause = f"{reason}: {detail}" if detail else reason
            logger.warning("no drafts from the sidecar (%s); decoding without them", cause)
        return Proposal()

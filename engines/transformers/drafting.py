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
from ..costs import CostTable
from ..fit import TargetShape, check_fit, served_depth, served_drafts
from ..log.records import RunRecords
from ..policies import VerifyPolicy
from ..verification import DraftDistribution
from .request import Request

logger = logging.getLogger("dspark.engines")

_FIRST_HANDSHAKE_SECONDS = 1.0  # a round's deadline can be too short to connect in
_WARNING_PAUSE_SECONDS = 10.0


class Proposal(NamedTuple):
    drafts: Sequence[int] = ()
    sources: Sequence[DraftDistribution] = ()  # one for each draft, if they were sampled
    reply: Draft | str = ""  # what the drafts were cut from, or just a status if no call was made


class Drafting:
    def __init__(
        self,
        client: Client | None,
        target: TargetShape,
        policy: VerifyPolicy | None,
        records: RunRecords | None,
    ) -> None:
        """Refuses a drafter that doesn't fit, if its sidecar is up. If it comes up later, it goes unused."""
        self._client, self._target = client, target
        self.policy, self._records = policy, records
        self.info: ServerInfo | None = None  # once set it holds, since the client refuses another drafter
        self._fault: str = "no_drafter" if client is None else Status.UNAVAILABLE  # while there is no info
        self._warned_at: dict[str, float] = {}
        self._announce_recovery = False
        if client is not None:
            with suppress(TimeoutError, ConnectionError):
                self._adopt(client.wait_ready(_FIRST_HANDSHAKE_SECONDS))

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        """Each request's drafts, from one call. A request that gets none has the reason counted."""
        if self._client is None:
            return [self._no_drafts(request, self._fault) for request in requests]
        started = perf_counter()
        if self.info is None and self._fault == Status.UNAVAILABLE:
            self._look_for_sidecar(self._client)
        steps = {request: _step(request) for request in requests if request.taps is not None}
        replies: dict[Request, Draft] = {}
        if steps and self.info:
            drafts = self._client.step(list(steps.values()), depth=served_depth(self.info))
            replies = dict(zip(steps, drafts, strict=True))
            if self._records:
                self._records.follow(self._client.info)
        waited = perf_counter() - started
        for request in requests:
            request.completion.draft_seconds.append(waited)
        proposals = [self._drafts_of(request, replies.get(request)) for request in requests]
        return proposals if self.policy is None else _shorten(proposals, self.policy)

    def record(self, request: Request, proposal: Proposal, accepted: int, kept: int, seconds: float) -> None:
        """Logs the round that has just added `kept` tokens."""
        if self._records:
            self._records.round(
                request.id,
                request.cache.length - kept,
                proposal.reply,
                offered=len(proposal.drafts),
                accepted=accepted,
                tokens=request.completion.token_ids[-kept:],
                temperature=request.sampler.temperature,
                seconds=seconds,
            )

    def record_costs(self, costs: CostTable) -> None:
        if self._records:
            self._records.costs(costs)

    def time_call(self, request: Request) -> float | None:
        """Seconds that a call takes for a made-up request, or None if it gives no drafts."""
        if self._client is None or self.info is None:
            return None
        started = perf_counter()
        [reply] = self._client.step([_step(request)], depth=served_depth(self.info))
        return perf_counter() - started if reply.ids else None

    def release(self, request: Request) -> None:
        if self._client is not None:
            self._client.release(request.id)
        if self._records and request.completion.rounds:
            self._records.end(request.id, request.cache.length, request.completion.finish_reason or "aborted")

    def _adopt(self, info: ServerInfo) -> None:
        check_fit(info, self._target)
        self.info = info
        if self._records:
            self._records.drafter(info, served_drafts(info))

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
            return self._no_drafts(request, Status.CATCHING_UP if self.info else self._fault)
        if not reply.ids:
            return self._no_drafts(request, reply.status, reply.detail)._replace(reply=reply)
        if not all(0 <= draft < self._target.vocab_size for draft in chain(reply.ids, *reply.candidate_ids)):
            return self._no_drafts(request, Status.BAD_REPLY, "a draft is outside the target's vocabulary")
        request.completion.partial_rounds += reply.status == Status.PARTIAL
        if self._announce_recovery:
            self._announce_recovery = False
            logger.warning("the sidecar is drafting again")
        candidates = zip(reply.candidate_ids, reply.candidate_probabilities, strict=True)
        sources = [DraftDistribution(*map(torch.tensor, each)) for each in candidates]
        return Proposal(request.usable(reply.ids), sources, reply)

    def _no_drafts(self, request: Request, status: str, detail: str = "") -> Proposal:
        reason = str(status)
        request.count_round_without_drafts(reason)
        due = perf_counter() >= self._warned_at.get(reason, -math.inf) + _WARNING_PAUSE_SECONDS
        if self._client is not None and due:
            self._warned_at[reason], self._announce_recovery = perf_counter(), True
            cause = f"{reason}: {detail}" if detail else reason
            logger.warning("no drafts from the sidecar (%s); decoding without them", cause)
        return Proposal(reply=reason)


def _step(request: Request) -> Step:
    sampling = request.sampler.draft_sampling(len(request.completion.token_ids))
    return Step(request.id, request.taps, request.first_tap_position, request.anchor, sampling=sampling)


def _shorten(proposals: Sequence[Proposal], policy: VerifyPolicy) -> list[Proposal]:
    confidences = [
        [] if isinstance(each.reply, str) else each.reply.confidences[: len(each.drafts)]
        for each in proposals
    ]
    lengths = zip(proposals, policy.lengths(confidences), strict=True)
    return [each._replace(drafts=each.drafts[:length]) for each, length in lengths]

"""Where the engine's drafts come from: nowhere, a sidecar or a shadow. None can cost a request a token."""

from collections.abc import Sequence
from itertools import chain
from time import perf_counter
from typing import NamedTuple

import torch

from ...client import Client, Draft, ServerInfo, Status, Step
from ..connection import Connection
from ..costs import CostTable
from ..fit import TargetShape, served_drafts
from ..log.records import Reply, RunRecords, Unasked
from ..log.schema import DraftSource
from ..lookup import DEFAULT_DRAFTS
from ..policies import VerifyPolicy
from ..shadow.scoring import Shadow
from ..verification import DraftDistribution
from .request import Request


class Proposal(NamedTuple):
    reply: Reply  # the sidecar's
    drafts: Sequence[int] = ()
    sources: Sequence[DraftDistribution] = ()  # one for each draft, if they were sampled
    confidences: Sequence[float] = ()
    origin: DraftSource | None = None  # set only where lookup had a say
    batch: int = 1  # the requests that shared the call


class Drafting:
    """What the decoding loop calls. This one is plain decoding."""

    @property
    def info(self) -> ServerInfo | None:
        return None

    def begin(self, request: Request) -> None:
        """Follows the prefill of a request that will have rounds."""

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        return [Proposal(Unasked("no_drafter"))] * len(requests)

    def record(self, request: Request, proposal: Proposal, accepted: int, kept: int, seconds: float) -> None:
        """Logs the round that has just added `kept` tokens."""

    def record_costs(self, costs: CostTable) -> None:
        """Puts the table in the log, if there is one."""

    def time_call(self, request: Request) -> float | None:
        """Seconds that a call takes for a made-up request, or None if it gives no drafts."""
        return None

    def release(self, request: Request) -> None:
        """Ends the request, finished or not."""


class LiveDrafting(Drafting):
    def __init__(self, client: Client, target: TargetShape, records: RunRecords | None) -> None:
        self._target, self._records = target, records
        self._connection = Connection(client, target.check, records)
        self._connection.open()

    @property
    def info(self) -> ServerInfo | None:
        return self._connection.info

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        replies, waited = self._ask(requests)
        _charge(requests, waited)
        return [each._replace(batch=len(requests)) for each in map(self._drafts_of, requests, replies)]

    def record(self, request: Request, proposal: Proposal, accepted: int, kept: int, seconds: float) -> None:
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
                verified=proposal.origin,
                source=request.source,
                batch=proposal.batch,
            )

    def record_costs(self, costs: CostTable) -> None:
        if self._records:
            self._records.costs(costs)

    def time_call(self, request: Request) -> float | None:
        [reply], waited = self._ask([request])
        return waited if reply.ids else None

    def release(self, request: Request) -> None:
        self._connection.client.release(request.id)
        if self._records and request.completion.rounds:
            self._records.end(request.id, request.cache.length, request.completion.finish_reason or "aborted")

    def _ask(self, requests: Sequence[Request]) -> tuple[list[Draft], float]:
        started = perf_counter()
        return self._connection.draft(list(map(_step, requests))), perf_counter() - started

    def _drafts_of(self, request: Request, reply: Draft) -> Proposal:
        if not all(0 <= draft < self._target.vocab_size for draft in chain(reply.ids, *reply.candidate_ids)):
            reply = Draft(Status.BAD_REPLY, detail="a draft is outside the target's vocabulary")
            self._connection.outages.warn(reply)
        candidates = zip(reply.candidate_ids, reply.candidate_probabilities, strict=True)
        sources = [DraftDistribution(*map(torch.tensor, each)) for each in candidates]
        return Proposal(reply, request.usable(reply.ids), sources, reply.confidences)


class ShadowDrafting(Drafting):
    """It proposes nothing. Each step shows the shadow what came of the last."""

    def __init__(self, shadow: Shadow, target: TargetShape, name: str | None) -> None:
        shadow.start("transformers", name, target.check)
        self._shadow = shadow

    @property
    def info(self) -> ServerInfo | None:
        return self._shadow.info

    def begin(self, request: Request) -> None:
        self._shadow.begin(request.id, request.prompt, request.source)

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        started = perf_counter()
        self._shadow.observe(
            [Step(each.id, each.taps, each.first_tap_position, each.anchor) for each in requests],
            [each.sampler.temperature for each in requests],
        )
        _charge(requests, perf_counter() - started)
        return [Proposal(Unasked("shadow"))] * len(requests)

    def record_costs(self, costs: CostTable) -> None:
        self._shadow.record_costs(costs)

    def release(self, request: Request) -> None:
        reason = request.completion.finish_reason
        self._shadow.finish(request.id, reason or "aborted", (request.cache.length, request.anchor))


def with_lookup(request: Request, proposal: Proposal, info: ServerInfo | None) -> Proposal:
    """The proposal, or a better one from the request's own text."""
    if request.lookup is None:
        return proposal
    started = perf_counter()
    choice = request.lookup.choose(proposal.reply, served_drafts(info) if info else DEFAULT_DRAFTS)
    request.completion.lookup_seconds += perf_counter() - started
    if choice.source != "lookup":
        return proposal._replace(origin=choice.source)
    copy = request.usable(choice.ids)
    return proposal._replace(drafts=copy, sources=(), confidences=choice.confidences, origin="lookup")


def shorten(proposals: Sequence[Proposal], policy: VerifyPolicy) -> list[Proposal]:
    lengths = policy.lengths([each.confidences[: len(each.drafts)] for each in proposals])
    return [each._replace(drafts=each.drafts[:n]) for each, n in zip(proposals, lengths, strict=True)]


def _charge(requests: Sequence[Request], waited: float) -> None:
    """All wait for the one call, and each pays a share of it."""
    for request in requests:
        request.completion.draft_seconds.append(waited)
        request.completion.charged_draft_seconds += waited / len(requests)


def _step(request: Request) -> Step:
    sampling = request.sampler.draft_sampling(len(request.completion.token_ids))
    return Step(request.id, request.taps, request.first_tap_position, request.anchor, sampling=sampling)

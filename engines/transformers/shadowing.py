"""The engine's side of shadow mode. It stands where `Drafting` does, and proposes nothing."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter

from ...client import ServerInfo, Step
from ..costs import CostTable
from ..fit import TargetShape, check_fit
from ..shadow.scoring import Shadow
from .drafting import Proposal
from .request import Request


class Shadowing:
    def __init__(self, shadow: Shadow, target: TargetShape, name: str | None) -> None:
        shadow.start("transformers", name, partial(check_fit, target=target))
        self._shadow = shadow

    @property
    def info(self) -> ServerInfo | None:
        return self._shadow.info

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        started = perf_counter()
        self._shadow.observe(
            [Step(each.id, each.taps, each.first_tap_position, each.anchor) for each in requests],
            [each.sampler.temperature for each in requests],
        )
        waited = perf_counter() - started
        for request in requests:
            request.completion.draft_seconds.append(waited)
            request.count_round_without_drafts("shadow")
        return [Proposal()] * len(requests)

    def record(self, request: Request, proposal: Proposal, accepted: int, kept: int, seconds: float) -> None:
        """The next `propose` shows the shadow what came of a round."""

    def record_costs(self, costs: CostTable) -> None:
        self._shadow.record_costs(costs)

    def time_call(self, request: Request) -> None:
        """The client is the shadow's, whose log has every call's latency."""

    def release(self, request: Request) -> None:
        reason = request.completion.finish_reason
        self._shadow.finish(request.id, reason or "aborted", (request.cache.length, request.anchor))

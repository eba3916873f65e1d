"""The engine's side of shadow mode. It proposes nothing, and each step shows what came of the last."""

from collections.abc import Sequence
from time import perf_counter

from ...client import ServerInfo, Step
from ..costs import CostTable
from ..fit import TargetShape
from ..replies import Unasked
from ..shadow.scoring import Shadow
from .drafting import Drafting, Proposal
from .request import Request


class Shadowing(Drafting):
    def __init__(self, shadow: Shadow, target: TargetShape, name: str | None) -> None:
        shadow.start("transformers", name, target.check)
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
        return [Proposal(Unasked("shadow"))] * len(requests)

    def record_costs(self, costs: CostTable) -> None:
        self._shadow.record_costs(costs)

    def release(self, request: Request) -> None:
        reason = request.completion.finish_reason
        self._shadow.finish(request.id, reason or "aborted", (request.cache.length, request.anchor))

"""Live speculation's lines in the acceptance log. A round's outcome comes with the pass after its drafts."""

from collections.abc import Sequence
from typing import Any

from ...client import Draft
from ..log.file import AcceptanceLog
from ..log.records import RunRecords, Unasked
from ..log.schema import EndReason
from .endings import Endings
from .requests import Request
from .rows import Kept
from .setup import Plan

_NOT_ASKED = Unasked("not_asked")  # vLLM wanted no drafts at this batch size


class Journal:
    def __init__(self, log: AcceptanceLog, plan: Plan) -> None:
        self.records = RunRecords(log, "live", "vllm", plan.name, plan.num_drafts)
        self._log, self._endings = log, Endings(plan.max_model_len)
        # Each request's anchor position, its drafts, and the requests that shared their call.
        self._open: dict[str, tuple[int, Draft | None, int]] = {}

    def add(self, request: Any) -> None:
        self._endings.add(request)

    def record(
        self, kept: Kept, added: Sequence[int], request: Request, reply: Draft | None, batch: int
    ) -> None:
        """Logs the round that this pass verified, which `added` tokens, and opens the next with `reply`."""
        if not added:
            return
        request_id, held = kept.request_id, added[:-1]
        first = kept.stop - len(held)
        position, earlier, shared_by = self._open.get(request_id, (None, None, 1))
        tokens, reason = self._endings.cut(request_id, first, added)
        if not tokens:
            return
        if position == first - 1:
            offered = min(len(request.offered), kept.verified)
            if reason and len(tokens) <= len(held):
                offered = min(offered, len(tokens))  # the text ended on a draft, so later ones are unknown
            self.records.round(
                request_id,
                first - 1,
                earlier or _NOT_ASKED,
                offered=offered,
                accepted=min(len(held), offered),
                tokens=tokens,
                temperature=self._endings.temperature(request_id),
                verified=request.source,
                batch=shared_by,
            )
        self._open[request_id] = first + len(tokens) - 1, reply, batch
        if reason:
            self._end(request_id, reason)

    def finish(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            if request_id in self._open:
                self._end(request_id, "aborted")
        self._endings.forget(request_ids)

    def close(self) -> None:
        self.finish(list(self._open))

    def _end(self, request_id: str, reason: EndReason) -> None:
        self.records.end(request_id, self._open.pop(request_id)[0], reason)
        if not self._open:
            self._log.hurry()

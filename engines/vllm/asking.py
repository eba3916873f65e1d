"""The asking rank's dealings with the sidecar."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from ...client import Client, Draft, ServerInfo, Status, Step
from ..connection import Connection
from ..tally import Tally
from .journal import Journal
from .recording import Recording
from .requests import Request
from .rows import Kept, Pass, RowFetcher
from .scopes import Scopes
from .setup import Plan

_REMARK = ", which vLLM reports as low acceptance"


class Asker:
    """A preempted request keeps its window: vLLM resumes it from cached blocks, which give no taps."""

    def __init__(
        self,
        client: Client,
        plan: Plan,
        device: torch.device,
        journal: Journal | None,
        lookup: bool,
        recording: Recording | None,
    ) -> None:
        self._lookup, self._scopes, self._recording = lookup, Scopes(), recording
        self._plan, self._journal, self._fetcher = plan, journal, RowFetcher(device)
        self.tally = Tally()
        self._requests: defaultdict[str, Request] = defaultdict(Request)
        self.connection = Connection(client, plan.check, journal.records if journal else None, _REMARK)
        with suppress(ValueError):  # the drafter has changed since the launcher's check; each round says so
            self.connection.open()

    @property
    def info(self) -> ServerInfo | None:
        return self.connection.info

    def add(self, request: Any) -> None:
        scope = self._scopes.of(request) if self._plan.shares_prefixes else ""
        self._requests[request.req_id] = Request(request, self._plan.temperature_scale, self._lookup, scope)
        if self._journal:
            self._journal.add(request)
        if self._recording:
            self._recording.add(request)

    def ask(self, target: Pass, count: int) -> dict[int, Draft]:
        """Up to `count` drafts for each request that sampled a token, by its place in the batch.

        It never raises: the other ranks are waiting, and the engine can do without drafts.
        """
        try:
            drafts = self._exchange(target, count)
        except Exception as error:
            drafts = self._go_without(target, self.connection.outages.failure("the plugin", error))
        self.tally.count_rounds(draft.status for draft in drafts.values())
        for row, request_id in enumerate(target.batch.req_ids):
            if row in drafts:
                drafts[row] = self._requests[request_id].offer(
                    drafts[row], count, self._plan.target.vocab_size
                )
            else:
                self._requests[request_id].offered = ()
        return drafts

    def finish(self, request_ids: Iterable[str]) -> None:
        finished = list(request_ids)
        for request_id in finished:
            self._requests.pop(request_id, None)
        self.connection.client.release(*finished)
        if self._journal:
            self._journal.finish(finished)
        if self._recording:
            self._recording.finish(finished)

    def close(self) -> None:
        self.tally.report()
        if self._journal:
            self._journal.close()

    def _exchange(self, target: Pass, count: int) -> dict[int, Draft]:
        if info := self.connection.poll():
            fetched = self._fetcher.fetch(target, self._plan.order(info), self._plan.rows(info))
        else:
            fetched = self._fetcher.fetch(target, [0], window=1)  # for the positions and tokens alone
            for request_id in target.batch.req_ids:
                self._requests[request_id].scope = ""  # it will open past vLLM's own hit
        added = [self._advance(kept) for kept in fetched]
        replies = (
            self._call(fetched, info, count) if info else self._go_without(target, self.connection.untapped)
        )
        if self._journal:
            for kept, tokens in zip(fetched, added, strict=True):
                request = self._requests[kept.request_id]
                self._journal.record(kept, tokens, request, replies.get(kept.row), len(replies))
        if self._recording and info:
            for kept, tokens in zip(fetched, added, strict=True):
                self._recording.record(kept, tokens, info)
        return replies

    def _advance(self, kept: Kept) -> list[int]:
        request = self._requests[kept.request_id]
        if offered := min(len(request.offered), kept.verified):
            self.tally.count_verified(offered, min(kept.accepted or 0, offered), request.source or "drafter")
        return request.advance(kept)

    def _call(self, fetched: list[Kept], info: ServerInfo, count: int) -> dict[int, Draft]:
        connection = self.connection
        steps: dict[int, Step] = {}
        inserts: list[Step] = []
        drafts: dict[int, Draft] = {}
        for kept in fetched:
            request_id, anchor = kept.request_id, kept.anchor if count else None
            if kept.stop >= info.max_model_len:
                connection.client.release(request_id)  # it only grows from here, so let another have the slot
                if anchor is not None:
                    detail = f"it is past the sidecar's --max-model-len of {info.max_model_len}"
                    drafts[kept.row] = Draft(Status.OUT_OF_RANGE, detail=detail)
                    connection.outages.warn(drafts[kept.row])
            elif anchor is None:
                inserts.append(self._requests[request_id].step(kept, None))
            else:
                steps[kept.row] = self._requests[request_id].step(kept, anchor)
        if steps:
            call = list(steps.values())
            opening = (steps[kept.row] for kept in fetched if kept.row in steps and kept.accepted is None)
            if inserts and any(_opens_within(step, chunk) for step in opening for chunk in inserts):
                call, inserts = call + inserts, []
            started = perf_counter()
            replies = connection.draft(call, n_out=count, margins=self._journal is not None)
            self.tally.count_wait(perf_counter() - started)
            drafts.update(zip(steps, replies, strict=False))
        if inserts:
            connection.client.submit(inserts)  # last and unawaited, so that a prompt delays nobody's drafts
        return drafts

    def _go_without(self, target: Pass, fault: Draft) -> dict[int, Draft]:
        batch = target.batch
        samples = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        drafts = dict.fromkeys(samples.nonzero()[0].tolist(), fault)
        self.connection.outages.follow(list(drafts.values()))
        return drafts


def _opens_within(step: Step, chunk: Step) -> bool:
    """Whether it may have hit blocks that this very pass computed, whose rows it then needs in its call."""
    is_related = bool(step.scope) and step.scope == chunk.scope
    return is_related and chunk.position < step.position <= chunk.position + len(chunk.taps)

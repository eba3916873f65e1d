"""The asking rank's dealings with the sidecar."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from ...client import Client, Draft, ServerInfo, Status, Step
from ..fit import served_depth
from ..tally import Tally
from .journal import Journal
from .rows import Kept, Pass, RowFetcher
from .setup import Plan

logger = logging.getLogger("dspark.engines")

_HANDSHAKE_SECONDS = 2.0  # a round's deadline can be too short to connect in


class Asker:
    """A preempted request keeps its window: vLLM resumes it from cached blocks, which give no taps."""

    def __init__(self, client: Client, plan: Plan, device: torch.device, journal: Journal | None) -> None:
        self._journal = journal
        self.tally = Tally()
        self.info: ServerInfo | None = None  # once set it holds, since the client refuses another drafter
        self._client, self._plan, self._fetcher = client, plan, RowFetcher(device)
        self._fault = Draft(Status.UNAVAILABLE, detail="no handshake yet")  # while there is no info
        self._drafted: set[str] = set()  # requests whose next pass verifies drafts, not padding
        self._has_failed = False
        with suppress(TimeoutError, ConnectionError):
            self._adopt(client.wait_ready(_HANDSHAKE_SECONDS))

    def add(self, request: Any) -> None:
        if self._journal:
            self._journal.add(request)

    def ask(self, target: Pass, count: int) -> dict[int, Draft]:
        """Up to `count` drafts for each request that sampled a token, by its place in the batch.

        It never raises: the other ranks are waiting, and the engine can do without drafts.
        """
        try:
            drafts = self._exchange(target, count)
        except Exception as error:
            logger.log(logging.DEBUG if self._has_failed else logging.ERROR, "drafting failed", exc_info=True)
            self._has_failed = True
            drafts = self._go_without(target, Draft(Status.FAILED, detail=f"in the plugin: {error!r}"))
        request_ids = target.batch.req_ids
        self._drafted.difference_update(request_ids)
        self._drafted.update(request_ids[row] for row, draft in drafts.items() if draft.ids)
        self.tally.report_if_due()
        return drafts

    def finish(self, request_ids: Iterable[str]) -> None:
        finished = list(request_ids)
        self._drafted.difference_update(finished)
        self._client.release(*finished)
        if self._journal:
            self._journal.finish(finished)
        self.tally.report_if_due()

    def close(self) -> None:
        self.tally.report()
        if self._journal:
            self._journal.close()

    def _adopt(self, info: ServerInfo) -> None:
        try:
            self._plan.check(info)
        except ValueError as error:
            self._fault = Draft(Status.WRONG_DRAFTER, detail=str(error))
        else:
            self.info = info
            if self._journal:
                self._journal.records.drafter(info, self._plan.num_drafts)

    def _exchange(self, target: Pass, count: int) -> dict[int, Draft]:
        if self.info is None and self._fault.status is Status.UNAVAILABLE and (late := self._client.info):
            self._adopt(late)
        if (info := self.info) is None:
            if self._journal:
                for kept in self._fetcher.fetch(target, [0], window=1):  # for the positions alone
                    self._journal.record(kept, self._fault)
            return self._go_without(target, self._fault)
        order = [self._plan.layers.index(layer) for layer in info.tap_layers]
        steps: dict[int, Step] = {}
        inserts: list[Step] = []
        drafts: dict[int, Draft] = {}
        fetched = self._fetcher.fetch(target, order, info.window)
        for kept in fetched:
            request_id = kept.request_id
            if kept.accepted is not None and request_id in self._drafted:
                self.tally.count_verified(kept.accepted)
            anchor = kept.anchor if count else None
            if kept.position + len(kept.taps) >= info.max_model_len:
                self._client.release(request_id)  # it only grows from here, so let another have the slot
                drafts |= _past_limit(kept, info) if anchor is not None else {}
            elif anchor is None:
                inserts.append(Step(request_id, kept.taps, kept.position))
            else:
                steps[kept.row] = Step(request_id, kept.taps, kept.position, anchor)
        started = perf_counter()
        if steps:
            margins = self._journal is not None
            replies = self._client.step(
                steps.values(), depth=served_depth(info), n_out=count, margins=margins
            )
            drafts.update(zip(steps, replies, strict=True))
        if drafts:
            self.tally.count_call(list(drafts.values()), perf_counter() - started)
        if inserts:
            self._client.submit(inserts)  # last and unawaited, so that a prompt delays nobody's drafts
        if self._journal:
            self._journal.records.follow(self._client.info)
            for kept in fetched:
                self._journal.record(kept, drafts.get(kept.row))
        return drafts

    def _go_without(self, target: Pass, fault: Draft) -> dict[int, Draft]:
        batch = target.batch
        samples = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        drafts = dict.fromkeys(samples.nonzero()[0].tolist(), fault)
        if drafts:
            self.tally.count_call(list(drafts.values()), 0.0)
        return drafts


def _past_limit(kept: Kept, info: ServerInfo) -> dict[int, Draft]:
    detail = f"it is past the sidecar's --max-model-len of {info.max_model_len}"
    return {kept.row: Draft(Status.OUT_OF_RANGE, detail=detail)}

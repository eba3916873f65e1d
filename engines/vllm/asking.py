"""The asking rank's dealings with the sidecar."""

from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from ...client import Client, Draft, ServerInfo, Status, Step
from ..connection import Connection
from ..tally import Tally
from .journal import Journal
from .rows import Pass, RowFetcher
from .setup import Plan

_REMARK = ", which vLLM reports as low acceptance"


class Asker:
    """A preempted request keeps its window: vLLM resumes it from cached blocks, which give no taps."""

    def __init__(self, client: Client, plan: Plan, device: torch.device, journal: Journal | None) -> None:
        self._plan, self._journal, self._fetcher = plan, journal, RowFetcher(device)
        self.tally = Tally()
        self._drafted: set[str] = set()  # requests whose next pass verifies drafts, not padding
        self.connection = Connection(client, plan.check, journal.records if journal else None, _REMARK)
        with suppress(ValueError):  # the drafter has changed since the launcher's check; each round says so
            self.connection.open()

    @property
    def info(self) -> ServerInfo | None:
        return self.connection.info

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
            drafts = self._go_without(target, self.connection.outages.failure("the plugin", error))
        self.tally.rounds.update(draft.status for draft in drafts.values())
        request_ids = target.batch.req_ids
        self._drafted.difference_update(request_ids)
        self._drafted.update(request_ids[row] for row, draft in drafts.items() if draft.ids)
        self.tally.report_if_due()
        return drafts

    def finish(self, request_ids: Iterable[str]) -> None:
        finished = list(request_ids)
        self._drafted.difference_update(finished)
        self.connection.client.release(*finished)
        if self._journal:
            self._journal.finish(finished)
        self.tally.report_if_due()

    def close(self) -> None:
        self.tally.report()
        if self._journal:
            self._journal.close()

    def _exchange(self, target: Pass, count: int) -> dict[int, Draft]:
        connection = self.connection
        if (info := connection.poll()) is None:
            if self._journal:
                for kept in self._fetcher.fetch(target, [0], window=1):  # for the positions alone
                    self._journal.record(kept, connection.untapped)
            return self._go_without(target, connection.untapped)
        steps: dict[int, Step] = {}
        inserts: list[Step] = []
        drafts: dict[int, Draft] = {}
        fetched = self._fetcher.fetch(target, self._plan.order(info), info.window)
        for kept in fetched:
            request_id = kept.request_id
            if kept.accepted is not None and request_id in self._drafted:
                self.tally.count_verified(kept.accepted)
            anchor = kept.anchor if count else None
            if kept.position + len(kept.taps) >= info.max_model_len:
                connection.client.release(request_id)  # it only grows from here, so let another have the slot
                if anchor is not None:
                    detail = f"it is past the sidecar's --max-model-len of {info.max_model_len}"
                    drafts[kept.row] = Draft(Status.OUT_OF_RANGE, detail=detail)
                    connection.outages.warn(drafts[kept.row])
            elif anchor is None:
                inserts.append(Step(request_id, kept.taps, kept.position))
            else:
                steps[kept.row] = Step(request_id, kept.taps, kept.position, anchor)
        if steps:
            started = perf_counter()
            replies = connection.draft(list(steps.values()), n_out=count, margins=self._journal is not None)
            self.tally.count_wait(perf_counter() - started)
            drafts.update(zip(steps, replies, strict=True))
        if inserts:
            connection.client.submit(inserts)  # last and unawaited, so that a prompt delays nobody's drafts
        if self._journal:
            for kept in fetched:
                self._journal.record(kept, drafts.get(kept.row))
        return drafts

    def _go_without(self, target: Pass, fault: Draft) -> dict[int, Draft]:
        batch = target.batch
        samples = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        drafts = dict.fromkeys(samples.nonzero()[0].tolist(), fault)
        self.connection.outages.follow(list(drafts.values()))
        return drafts

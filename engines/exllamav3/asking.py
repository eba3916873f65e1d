"""Live speculation: each pass's rows wait for the next round's one call to the sidecar."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...client import Client, Draft, ServerInfo, Status, Step
from ..connection import Connection
from ..log.records import Reply, RunRecords, Unasked, shared_length
from ..log.schema import DraftSource
from ..lookup import Lookup
from ..policies import Threshold
from ..tally import Tally
from .options import Options
from .requests import Request


class Offer(NamedTuple):
    reply: Reply = Unasked("not_asked")  # the sidecar's
    ids: Sequence[int] = ()
    confidences: Sequence[float] = ()
    source: DraftSource | None = None  # set only where lookup had a say
    batch: int = 1  # the requests that shared the call


class Asker:
    """A job's first pass has no drafts, so that its first token never waits for its prompt to be sent."""

    def __init__(
        self,
        client: Client,
        options: Options,
        check: Callable[[ServerInfo], None],
        records: RunRecords | None,
        vocab_size: int,
    ) -> None:
        self._connection, self._records = Connection(client, check, records), records
        self._connection.open()
        self.tally, self.outages = Tally(), self._connection.outages
        self._policy, self._has_lookup = Threshold(options.threshold), options.lookup
        self._vocabulary = range(vocab_size)
        self._unsent: dict[Request, Step] = {}  # from each one's last pass, and ending at its anchor
        self._offers: dict[Request, Offer] = {}  # for the pass that is running
        self._lookups: dict[Request, Lookup] = {}
        self._answering: set[Request] = set()  # past their first token

    def poll(self) -> ServerInfo | None:
        return self._connection.poll()

    def begin(self, request: Request) -> None:
        if self._has_lookup:
            self._lookups[request] = Lookup(request.tokens)

    def prefilled(self, request: Request, taps: np.ndarray, position: int) -> None:
        self._send([*self._take([request]).values(), request.step(taps, position)])

    def draft(self, batch: Sequence[Request], most: int) -> tuple[list[Sequence[int]], int]:
        """Each request's drafts, and how many the batch should verify. A pass has one width for all."""
        replies = self._ask(self._take(batch))
        self.tally.count_rounds(reply.status for reply in replies.values())
        self._offers = {each: self._offer(each, reply, most, len(replies)) for each, reply in replies.items()}
        offers = [self._offers.get(request, Offer()) for request in batch]
        return [each.ids for each in offers], max(self._policy.lengths([each.confidences for each in offers]))

    def flush(self) -> None:
        """Sends the rows that no call took, as when the generator's row limit leaves no room for drafts."""
        self._send(self._take(list(self._unsent)).values())

    def decoded(self, passed: Sequence[tuple[Request, np.ndarray | None, list[int]]], width: int) -> None:
        """Takes each request with its kept rows and its new tokens, after a pass over `width` drafts."""
        offers, self._offers = self._offers, {}
        for request, taps, added in passed:
            if self._has_lookup and added:
                self._lookups[request].extend(added)
            elif self._has_lookup:
                self._lookups[request] = Lookup(request.tokens)
            if added:
                position = len(request.tokens) - 1 - len(added)
                self._unsent[request] = request.step(taps, position, added[-1])
                if request in self._answering:
                    self._score(request, position, offers.get(request, Offer()), added, width)
                self._answering.add(request)

    def finish(self, request: Request) -> None:
        self._lookups.pop(request, None)
        # A chat's next turn hits its last rows too. They are awaited, or an idle client would hold the slot.
        last = self._inserts(step for step in self._take([request]).values() if step.tokens is not None)
        if last:
            self._connection.draft(last)
        self._connection.client.release(request.id)
        if self._records and request in self._answering:
            self._records.end(request.id, len(request.tokens) - 1, request.ending)
        self._answering.discard(request)

    def close(self) -> None:
        self.tally.report()

    def _take(self, requests: Sequence[Request]) -> dict[Request, Step]:
        return {request: self._unsent.pop(request) for request in requests if request in self._unsent}

    def _ask(self, steps: dict[Request, Step]) -> dict[Request, Draft]:
        replies = {}
        for request in [request for request, step in steps.items() if self._is_too_long(step)]:
            del steps[request]
            self._connection.client.release(request.id)  # it only grows from here, so free its slot
            replies[request] = Draft(Status.OUT_OF_RANGE, detail="it is past the sidecar's --max-model-len")
            self.outages.warn(replies[request])
        if steps:
            started = perf_counter()
            drafts = self._connection.draft(list(steps.values()), margins=self._records is not None)
            self.tally.count_wait(perf_counter() - started)
            replies.update(zip(steps, drafts, strict=True))
        return replies

    def _send(self, steps: Iterable[Step]) -> None:
        """Unawaited, so that no token waits for them."""
        if inserts := self._inserts(steps):
            self._connection.client.submit(inserts)

    def _inserts(self, steps: Iterable[Step]) -> list[Step]:
        usable = (step for step in steps if step.taps is not None and not self._is_too_long(step))
        return [replace(step, anchor=None) for step in usable]

    def _is_too_long(self, step: Step) -> bool:
        info = self._connection.info
        return bool(info and step.taps is not None and step.position + len(step.taps) >= info.max_model_len)

    def _offer(self, request: Request, reply: Draft, most: int, batch: int) -> Offer:
        offer = Offer(reply, reply.ids[:most], reply.confidences[:most], None, batch)
        if not self._has_lookup:
            return offer
        source, ids, confidences = self._lookups[request].choose(reply, min(len(reply.ids) or most, most))
        known = list(takewhile(self._vocabulary.__contains__, ids))  # an image's tokens lie outside it
        return offer._replace(ids=known, confidences=confidences[: len(known)], source=source)

    def _score(self, request: Request, position: int, offer: Offer, added: list[int], width: int) -> None:
        offered = min(len(offer.ids), width)
        accepted = shared_length(offer.ids[:offered], added)
        if accepted == len(added):  # the job ended or paused on a draft, so later ones were never judged
            offered = accepted = accepted - (not request.job.is_finished)
        if offer.ids:
            self.tally.count_verified(offered, accepted, offer.source or "drafter")
        if self._records:
            self._records.round(
                request.id,
                position,
                offer.reply,
                offered=offered,
                accepted=accepted,
                tokens=added,
                temperature=request.temperature,
                verified=offer.source,
                batch=offer.batch,
            )

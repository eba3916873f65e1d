"""What the generator takes for a DFlash draft model and its cache. Nothing here may raise into it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...client import ServerInfo
from ...protocol.info import PREFIX_CACHE
from ..trace.writer import Trace
from .asking import Asker
from .requests import Request
from .shadowing import Shadower
from .taps import block_scalars, clamped_rows, exported_layers, join_taps, scale_taps

logger = logging.getLogger("dspark.engines")

_PADDING = 0  # for a job with fewer drafts than its batch verifies; the target judges it like any other


class DraftCache:
    """It has no pages: the sidecar finds rows by request and by token, wherever the generator keeps them."""

    initialized = True

    def __init__(self, max_num_tokens: int) -> None:
        self.max_num_tokens = max_num_tokens
        self.layers: dict[Any, Any] = {}
        self.model = SimpleNamespace(loaded_tp=False, config=None)

    def get_all_tensors(self) -> list[Any]:
        return []

    def copy_page(self, *_: Any) -> None:
        """Follows a hit within a page."""

    def pages_rewritten(self, *_: Any) -> None:
        """Follows a defragmentation."""


class DraftModel:
    loaded_tp = False
    fwd_modules = ()  # with no device of its own, prefill stays on the generator's thread

    def __init__(
        self,
        asker: Asker | Shadower,
        trace: Trace | None,
        drafts: int,
        target: str,
        prefix_cache: bool,
        close: Callable[[], None],
    ) -> None:
        self.caps = {"dflash_draft": True, "default_draft_size": drafts}
        self.config = SimpleNamespace(block_size=drafts)
        self.tally, self._asker, self._trace, self._close = asker.tally, asker, trace, close
        self._drafts, self._target, self._prefix_cache = drafts, target, prefix_cache
        self._requests: dict[Any, Request] = {}  # by job
        self._info: ServerInfo | None = None  # whose layers the running pass exports
        self._batch: list[Request] = []  # that pass's, if it decodes
        self._width = 0  # the drafts that it verifies
        self._has_clamped = self._is_closed = False
        self.tally.count_clamped(0)

    def follow(self, generator: Any) -> None:
        """Wraps the generator's methods, since it names no job to its draft model, nor says when one ends."""
        self._generator, decode = generator, generator.iterate_gen
        self._scalars = block_scalars(generator.model)

        def iterate_gen(results: list[Any], draft_tokens: Any = None) -> None:
            self._batch, self._width = [], 0 if draft_tokens is None else draft_tokens.shape[-1]
            with self._harmless():
                self._batch = self._decoding()
                self._asker.flush()
            decode(results, draft_tokens)
            for result in results:
                if "eos_reason" in result and (request := self._requests.get(result["job"])):
                    request.ending = "length" if result["eos_reason"] == "max_new_tokens" else "stop"

        generator.iterate_gen = _then(iterate_gen, self._release_departed)
        generator.cancel = _then(generator.cancel, self._release_departed)
        generator.clear_queue = _then(generator.clear_queue, self._release_departed)
        generator.close = _then(getattr(generator, "close", lambda: None), self.close)

    def close(self) -> None:
        """Releases every request, and ends the log. A generator that goes on decodes plainly."""
        for job in list(self._requests):
            self._release(job)
        self._is_closed, self._info = True, None
        self._close()

    @property
    def draft_verifier_params(self) -> dict[str, Any]:
        """Read before each pass of the target, so a sidecar that comes up late is tapped for at once."""
        self._info = None if self._is_closed else self._asker.poll()
        return {"export_state_layers": exported_layers(self._info)} if self._info else {}

    def forward(self, input_ids: Any, params: dict[str, Any]) -> Any:
        """Each anchor of `input_ids`, [jobs, 1], followed by its drafts."""
        params["draft_confidence_len"] = 0  # a plain step
        with self._harmless():
            if batch := self._decoding():
                drafts, width = self._asker.draft(batch, self._drafts)
                rows = [
                    [request.tokens[-1], *ids[:width], *[_PADDING] * (width - len(ids))]
                    for request, ids in zip(batch, drafts, strict=True)
                ]
                input_ids, params["draft_confidence_len"] = input_ids.new_tensor(rows), width
        return input_ids

    def sample_from_state(self, state: Any, params: dict[str, Any]) -> Any:
        return state

    def update_kv_from_target(
        self, target_hidden: Sequence[Any] | None, cache: Any, params: dict[str, Any], lengths: Any = None
    ) -> None:
        """Follows each pass. A prefill chunk has no `lengths`."""
        with self._harmless():
            if lengths is not None and self._batch:
                self._decoded(target_hidden)
            elif lengths is None and self._info:
                self._prefilled(target_hidden, params, self._info)

    def _prefilled(self, states: Sequence[Any] | None, params: dict[str, Any], info: ServerInfo) -> None:
        # Tensor parallelism leaves a copy of the table on a card. No two jobs share their last page.
        jobs, table = self._generator.active_jobs, params["block_table"].cpu()
        [job] = (job for job in jobs if job.sequences[0].block_index_tensor.equal(table))
        request, position, skipped = self._request(job), int(params["cache_seqlens"][0]), 0
        is_cached = self._prefix_cache and PREFIX_CACHE in info.features
        if not is_cached and not (self._trace and self._trace.is_recording):  # then only a window is of use
            skipped = max(0, len(request.tokens) - info.window - position)
        [taps] = join_taps(states, info, slice(skipped, None))
        if len(taps):
            self._asker.prefilled(request, self._finished(taps, info), position + skipped)
            if self._trace:
                self._trace.add(request.id, info, position + skipped, taps, ())

    def _decoded(self, states: Sequence[Any] | None) -> None:
        """A job's own text says what it kept. `lengths` would also count rows that a banned string undid."""
        added = [request.advance() for request in self._batch]
        kept: list[np.ndarray | None] = [None] * len(added)
        if info := self._info:
            taps = join_taps(states, info, slice(max(map(len, added))))
            kept = [self._finished(rows[: len(new)], info) for rows, new in zip(taps, added, strict=True)]
        passed = list(zip(self._batch, kept, added, strict=True))
        self._asker.decoded(passed, self._width)
        if self._trace and self._info:
            for request, rows, tokens in passed:
                self._trace.add(request.id, self._info, len(request.tokens) - 1 - len(tokens), rows, tokens)
                if not tokens:  # a trace's texts only grow, so a rewound one goes on as a new prompt
                    self._trace.finish(request.id)
                    self._trace.begin(request.id, request.tokens, scope=request.scope)

    def _finished(self, taps: np.ndarray, info: ServerInfo) -> np.ndarray:
        """In place. Clamped rows are counted first, since a scalar would hide them."""
        if rows := clamped_rows(taps):
            self.tally.count_clamped(rows)
            if not self._has_clamped:
                logger.warning("exllamav3 has clamped taps to float16's range, which can weaken drafts")
            self._has_clamped = True
        scale_taps(taps, self._scalars, info)
        return taps

    def _decoding(self) -> list[Request]:
        """In the order of the batch's rows."""
        jobs = () if self._is_closed else self._generator.active_jobs
        return [self._request(job) for job in jobs if job.is_prefill_done()]

    def _request(self, job: Any) -> Request:
        if job not in self._requests:
            request = self._requests[job] = Request(job, self._target, self._prefix_cache)
            self._asker.begin(request)
            if self._trace:
                self._trace.begin(request.id, request.tokens, scope=request.scope)
        return self._requests[job]

    def _release_departed(self) -> None:
        for job in self._requests.keys() - {*self._generator.active_jobs, *self._generator.pending_jobs}:
            self._release(job)

    def _release(self, job: Any) -> None:
        request = self._requests.pop(job)
        with self._harmless():
            self._asker.finish(request)
            if self._trace:
                self._trace.finish(request.id)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = self._asker.outages.failure("the exllamav3 adapter", error)
            self._asker.outages.warn(fault)
            self.tally.count_rounds([fault.status])


def _then(method: Callable[..., Any], after: Callable[[], None]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        finally:
            after()

    return call

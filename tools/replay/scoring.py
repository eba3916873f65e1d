"""Makes the rounds that live speculation would have made on a trace's texts."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
import torch

from ...client import Draft, Status
from ...drafter import Drafter
from ...engines.log.records import shared_length
from ...engines.lookup import Lookup
from ...engines.trace.reader import Text, TraceReader
from ..reporting.intervals import GROUPS
from ..reporting.rounds import MAX_SOURCES

_ROWS_AT_ONCE = 1024  # of a prompt
_TIMED_ROUNDS = 4096  # the latest


def read_taps(trace: TraceReader, text: Text, start: int, stop: int, columns: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(trace.rows(text, start, stop, columns)).view(getattr(torch, trace.run.dtype))


class Score:
    """One drafter's sums. Requests fall into the same groups for every drafter, which pairs them."""

    def __init__(self, drafter: Drafter, trace: TraceReader, lookup: bool) -> None:
        self._drafter, self._trace, self._looks_up = drafter, trace, lookup
        info = drafter.info
        self._columns = trace.columns(info.tap_layers, info.hidden_size, info.vocab_size)
        self.sources: dict[str, int] = {}
        self.rounds, self.accepted = np.zeros((2, MAX_SOURCES + 1, GROUPS))
        self.requests = self.partial_rounds = self.rounds_without_drafts = 0
        self._seconds, self._timed = np.zeros(_TIMED_ROUNDS), 0

    @property
    def round_seconds(self) -> float | None:
        return float(np.median(self._seconds[: self._timed])) if self._timed else None

    def run(self, advance: Callable[[int], None]) -> None:
        done = 0
        for text in self._trace.texts():
            if len(self.sources) < MAX_SOURCES:
                self.sources.setdefault(text.source, len(self.sources))
            self._replay(text, (self.sources.get(text.source, MAX_SOURCES), self.requests % GROUPS))
            self.requests += 1
            advance(self._trace.read_bytes - done)
            done = self._trace.read_bytes

    def _replay(self, text: Text, cell: tuple[int, int]) -> None:
        info, tokens, position = self._drafter.info, text.tokens.tolist(), text.prompt_length
        lookup = Lookup(tokens[: position + 1]) if self._looks_up else None
        count, held = info.block_size - info.first_draft_row, max(text.start, position - info.window)
        self._drafter.reset_slots([0])
        while position < len(tokens) - 1:
            reply = self._draft(text, held, position)
            drafts = lookup.choose(reply, count).ids if lookup else reply.ids
            following = tokens[position + 1 : position + count + 2]
            accepted = shared_length(drafts, following)
            self.rounds[cell] += 1
            self.accepted[cell] += accepted
            self.rounds_without_drafts += not reply.ids
            self.partial_rounds += reply.status is Status.PARTIAL
            if lookup:
                lookup.extend(following[: accepted + 1])
            held, position = position, position + accepted + 1

    def _draft(self, text: Text, held: int, position: int) -> Draft:
        """For the anchor at `position`, after inserting the rows from `held` on."""
        drafter, info = self._drafter, self._drafter.info
        if position >= info.max_model_len:
            return Draft(Status.OUT_OF_RANGE)
        for start in range(held, position, _ROWS_AT_ONCE):
            positions = range(start, min(start + _ROWS_AT_ONCE, position))
            taps = read_taps(self._trace, text, start, positions.stop, self._columns)
            if positions.stop < position:
                drafter.insert([0] * len(taps), positions, taps)
        anchor = min(int(text.tokens[position]), info.vocab_size - 1)  # past it is only padding
        started = perf_counter()
        out = drafter.step(
            [0], [anchor], [position - 1], tap_slots=[0] * len(taps), tap_positions=positions, taps=taps
        ).cpu()
        if position > text.prompt_length:
            self._seconds[self._timed % _TIMED_ROUNDS] = perf_counter() - started
            self._timed += 1
        if not out.finite[0]:
            return Draft(Status.FAILED)
        rows = drafter.held_range(0)
        is_partial = rows.start and (len(rows) < info.window or info.window_is_limit)
        return Draft(
            Status.PARTIAL if is_partial else Status.OK, out.ids[0].tolist(), out.confidences[0].tolist()
        )

"""Runs every step through static buffers, replaying a captured graph where one fits."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...exl3.capture import Capturer, Step
from ..model.base import Model, Observer
from ..model.config import MAX_DEPTH, Config
from .buffers import Inputs, Request, Rows
from .output import DraftOutput, join_outputs, planes, unpack_candidates, unpack_drafts
from .storage import Storage

_EAGER_BATCH = 16
_EAGER_ROWS = 128


class GraphKey(NamedTuple):
    """A step inserts `insert_rows` rows, then drafts for `batch` requests. Either may be zero."""

    batch: int = 0
    depth: int = 0
    n_out: int = 0
    insert_rows: int = 0
    sampled: bool = False


class Runner:
    """One set of buffers and the graphs captured over them. Any size is padded or split to fit."""

    def __init__(
        self,
        model: Model,
        config: Config,
        storage: Storage,
        last_position: Tensor,
        keys: Iterable[GraphKey],
        capturer: Capturer,
    ) -> None:
        self.model, self.storage, self._last_position = model, storage, last_position
        self.keys = sorted(keys)
        batch = max([_EAGER_BATCH, *(key.batch for key in self.keys)])
        rows = max([_EAGER_ROWS, *(key.insert_rows for key in self.keys)])
        self.inputs = Inputs(batch, rows, config.tap_width, model.embedding, storage)
        self.outputs = torch.zeros(
            planes(sampled=True) * batch * MAX_DEPTH, dtype=torch.int32, device=storage.ring.device
        )
        self._insert_keys = [key for key in self.keys if not key.batch]
        self.graphs: dict[GraphKey, Step] = {}
        if self.keys:
            self.inputs.fill(batch, (), Rows())
        for key in reversed(self.keys):  # largest first, so that the rest fit in its share of the pool
            self.graphs[key] = capturer(partial(self.run_eagerly, key))

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.outputs.nbytes

    @torch.inference_mode()
    def run_eagerly(self, key: GraphKey, observe: Observer | None = None) -> None:
        """The step: no host reads, and no shape that depends on data."""
        inputs, batch, rows = self.inputs, key.batch, key.insert_rows
        ring, paged = self.storage.ring, inputs.paged(batch, rows)
        if rows:
            self.model.insert(
                ring, inputs.tap_slots[:rows], inputs.tap_positions[:rows], inputs.taps[:rows], paged
            )
        if not batch:
            return
        packed = self._packed(key)
        block = ring, inputs.context(batch), inputs.anchors(batch), self._last_position, key.depth
        if key.sampled:
            self.model.sample(
                *block, unpack_drafts(packed), inputs.controls(batch), unpack_candidates(packed), paged
            )
        else:
            self.model.draft(*block, unpack_drafts(packed), observe, paged)

    def insert(self, rows: Rows, pads_with_copies: bool = False) -> None:
        """Rows for the scratch slot need `pads_with_copies`, or the usual padding would overwrite one."""
        count = len(rows.slots)
        limit = self._insert_keys[-1].insert_rows if self._insert_keys else self.inputs.rows
        if count > limit:
            rows = rows.part(slice(None))  # which joins the taps, once
            for start in range(0, count, limit):
                self.insert(rows.part(slice(start, start + limit)), pads_with_copies)
        elif count:
            fitting = (key for key in self._insert_keys if key.insert_rows >= count)
            key = next(fitting, GraphKey(insert_rows=count))
            if pads_with_copies and count < key.insert_rows:
                rows = rows.part([min(row, count - 1) for row in range(key.insert_rows)])
            self._run(key, (), rows)

    def draft(
        self, requests: Sequence[Request], depth: int, n_out: int, rows: Rows, sampled: bool
    ) -> DraftOutput:
        """Inserts `rows` first: in the same graph, if they fit."""
        if not requests:
            self.insert(rows)
            return self.output(GraphKey(0, depth, n_out, 0, sampled), 0, n_out)
        usable = [
            key for key in self.keys if (key.depth, key.sampled) == (depth, sampled) and key.n_out >= n_out
        ]
        limit = usable[-1].batch if usable else self.inputs.batch
        if len(requests) > limit:
            self.insert(rows)
            chunks = (requests[start : start + limit] for start in range(0, len(requests), limit))
            return join_outputs([self.draft(chunk, depth, n_out, Rows(), sampled) for chunk in chunks])

        count = len(rows.slots)
        exact = GraphKey(len(requests), depth, n_out, 0, sampled)
        key = next((key for key in usable if key.batch >= len(requests)), exact)
        joint = next((k for k in usable if k[:3] == key[:3] and k.insert_rows >= count), None)
        if joint is None:
            self.insert(rows)
        self._run(joint or key, requests, rows if joint else Rows())
        return self.output(key, len(requests), n_out)

    def output(self, key: GraphKey, batch: int, n_out: int) -> DraftOutput:
        return DraftOutput(self._packed(key).clone(), batch, n_out)

    def _run(self, key: GraphKey, requests: Sequence[Request], rows: Rows) -> None:
        self.inputs.fill(key.batch, requests, rows)
        if replay := self.graphs.get(key):
            replay()
        else:
            self.run_eagerly(key)

    def _packed(self, key: GraphKey) -> Tensor:
        shape = planes(key.sampled), key.batch, key.n_out
        return self.outputs[: math.prod(shape)].view(shape)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton and graph replay use the current device, whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def batch_ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, then `most`: few graphs, and under a third of any is padding."""
    rungs = {size << power for size in (1, 3) for power in range(most.bit_length())}
    return sorted({most, *(rung for rung in rungs if rung < most)})


def graph_keys(
    batch_sizes: Sequence[int],
    depths: Sequence[int],
    n_outs: Sequence[int],
    insert_rows: Sequence[int],
    sampled: bool = False,
    first_draft_row: int = 0,
) -> set[GraphKey]:
    """A graph per row bucket, and two per (batch, depth, n_out): the draft, and a whole decode round."""
    keys = {GraphKey(insert_rows=rows) for rows in insert_rows}
    for batch, depth, drawn in product(batch_sizes, depths, {False, sampled}):
        round_rows = batch * (max(depths) - first_draft_row + 1)  # every draft accepted, and the anchor
        drafts = depth - first_draft_row
        for n_out in {min(n_out, drafts) for n_out in n_outs if n_out <= depth} or {drafts}:
            keys |= {GraphKey(batch, depth, n_out, rows, drawn) for rows in (0, round_rows)}
    return keys

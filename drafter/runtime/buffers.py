"""The step's static inputs. Graphs hold their addresses, so they are never resized."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...fused.types import Context, SamplingControls
from ...protocol.window import PAGE_ROWS
from ..model.base import Anchors, Paged
from .storage import SCRATCH_PAGES, Storage


class Request(NamedTuple):
    slot: int
    start: int  # of its context
    last: int
    anchor: int
    seed: int = 0
    top_k: int = 1  # one candidate makes a sampled graph draft greedily
    temperature: float = 1.0
    ring_start: int = 0  # rings beside paged layers may hold less of the context


class Rows(NamedTuple):
    """Context rows to insert. The taps come in pieces whose rows follow each other."""

    slots: Sequence[int] = ()
    positions: Sequence[int] = ()
    taps: Sequence[Tensor] = ()
    # For paged layers. Without these, the rows go to the scratch pages.
    owners: Sequence[int] = ()  # the slots whose pages they are
    pages: Sequence[int] = ()

    def part(self, rows: slice | list[int]) -> "Rows":
        taps = self.taps[0] if len(self.taps) == 1 else torch.cat(list(self.taps))

        def pick(field: Sequence[int]) -> Sequence[int]:
            return field[rows] if isinstance(rows, slice) else field and [field[row] for row in rows]

        return Rows(pick(self.slots), pick(self.positions), [taps[rows]], pick(self.owners), pick(self.pages))


class Inputs:
    """Anchors' embeddings, indices and taps in one block of bytes, so that a round needs one upload.

    A batch takes the last of the embeddings and the first of the taps, which keeps that upload short.
    """

    def __init__(self, batch: int, rows: int, tap_width: int, embedding: Tensor, storage: Storage) -> None:
        self.batch, self.rows = batch, rows
        self._embedding, self._storage = embedding, storage
        device, dtype, hidden = storage.ring.device, storage.ring.dtype, embedding.shape[1]
        # These lengths keep every field on a 16-byte boundary. Triton compiles per alignment.
        anchors = batch + -batch % 8
        lengths = [batch + batch % 2] * len(Request._fields) + [rows + rows % 2] * 4
        self._anchor_bytes, self._row_bytes = hidden * dtype.itemsize, tap_width * dtype.itemsize
        sizes = [anchors * self._anchor_bytes, 8 * sum(lengths), rows * self._row_bytes]
        self._index_span = sizes[0], sizes[0] + sizes[1]
        self._block = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        staged = device.type == "cuda"
        self._host = self._block
        if device.type != "cpu":
            self._host = torch.zeros(len(self._block), dtype=torch.uint8, pin_memory=staged)
        self._uploaded = torch.cuda.Event() if staged else None

        def views(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            embedded, indices, taps = block.split(sizes)
            return (
                embedded.view(dtype).view(anchors, hidden),
                indices.view(torch.int64),
                taps.view(dtype).view(rows, tap_width),
            )

        self._anchor_rows, indices, self.taps = views(self._block)
        *request_fields, self.tap_slots, self.tap_positions, self._owners, self._pages = indices.split(
            lengths
        )
        *self._context, self._anchor_ids, seeds, top_ks, temperatures, self._paged_starts = request_fields
        self._controls = seeds, top_ks, temperatures.view(torch.float64)
        self._host_anchor_rows, host_indices, self._host_taps = views(self._host)
        self._host_anchor_ids = host_indices.split(lengths)[Request._fields.index("anchor")]
        self._host_requests = host_indices[: sum(lengths[:-4])].view(-1, lengths[0]).numpy().T
        self._host_rows = host_indices[sum(lengths[:-4]) :].view(4, -1).numpy()

    @property
    def nbytes(self) -> int:
        return self._block.nbytes

    def context(self, batch: int) -> Context:
        return Context(*(field[:batch] for field in self._context))

    def paged(self, batch: int, rows: int) -> Paged | None:
        _, pool, table = self._storage
        if table is None:
            return None
        return Paged(pool, table, self._paged_starts[:batch], self._owners[:rows], self._pages[:rows])

    def anchors(self, batch: int) -> Anchors:
        return Anchors(self._anchor_ids[:batch], self._anchor_rows[-batch:])

    def controls(self, batch: int) -> SamplingControls:
        return SamplingControls(*(field[:batch] for field in self._controls))

    def fill(self, batch: int, requests: Sequence[Request], rows: Rows) -> None:
        """For a step of `batch` requests. Padding points at the scratch slot, so its taps may stay stale."""
        if self._uploaded:
            self._uploaded.synchronize()  # the last copy may still be reading the pinned block
        scratch = self._storage.scratch_slot
        self._host_requests[:] = _as_integers(Request(scratch, start=0, last=-1, anchor=0))
        self._host_rows.T[:] = scratch, 0, scratch, 0
        if requests:
            self._host_requests[: len(requests)] = [_as_integers(request) for request in requests]
        if batch and not self._embedding.is_meta:
            self._host_anchor_rows[-batch:] = self._embedding.index_select(0, self._host_anchor_ids[:batch])
        count = len(rows.slots)
        self._host_rows[:2, :count] = rows.slots, rows.positions
        if rows.pages:
            self._host_rows[2:, :count] = rows.owners, rows.pages
        elif self._storage.table is not None:
            self._host_rows[3] = self._host_rows[1] // PAGE_ROWS % SCRATCH_PAGES

        from_host = all(piece.is_cpu for piece in rows.taps)
        filled, taps = 0, self._host_taps if from_host else self.taps
        for piece in rows.taps:
            taps[filled : filled + len(piece)] = piece
            filled += len(piece)
        if self._uploaded:
            start, stop = self._index_span
            used = slice(start - batch * self._anchor_bytes, stop + from_host * count * self._row_bytes)
            self._block[used].copy_(self._host[used], non_blocking=True)
            self._uploaded.record()


def _as_integers(request: Request) -> tuple[int, ...]:
    """The rings' start comes first, and the pages' last. The temperature travels as its float64 bits."""
    slot, start, last, anchor, seed, top_k, temperature, ring_start = request
    [bits] = struct.unpack("q", struct.pack("d", temperature))
    return slot, max(start, ring_start), last, anchor, seed, top_k, bits, start

"""The step's static inputs. Graphs hold their addresses, so they are never resized."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...fused.types import Context, SamplingControls
from ..model.base import Anchors


class Request(NamedTuple):
    slot: int
    start: int  # of its context
    last: int
    anchor: int
    seed: int = 0
    top_k: int = 1  # one candidate makes a sampled graph draft greedily
    temperature: float = 1.0


class Rows(NamedTuple):
    """Context rows to insert. The taps come in pieces whose rows follow each other."""

    slots: Sequence[int] = ()
    positions: Sequence[int] = ()
    taps: Sequence[Tensor] = ()


class Inputs:
    """Anchors' embeddings, indices and taps in one block of bytes, so that a round needs one upload.

    A batch takes the last of the embeddings and the first of the taps, which keeps that upload short.
    """

    def __init__(self, batch: int, rows: int, tap_width: int, embedding: Tensor, ring: Tensor) -> None:
        self.batch, self.rows = batch, rows
        self._embedding, self._scratch_slot = embedding, ring.shape[1] - 1
        device, dtype, hidden = ring.device, ring.dtype, embedding.shape[1]
        # These lengths keep every field on a 16-byte boundary. Triton compiles per alignment.
        anchors = batch + -batch % 8
        lengths = [batch + batch % 2] * len(Request._fields) + [rows + rows % 2] * 2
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
        *request_fields, self.tap_slots, self.tap_positions = indices.split(lengths)
        *self._context, self._anchor_ids, seeds, top_ks, temperatures = request_fields
        self._controls = seeds, top_ks, temperatures.view(torch.float64)
        self._host_anchor_rows, host_indices, self._host_taps = views(self._host)
        self._host_anchor_ids = host_indices.split(lengths)[Request._fields.index("anchor")]
        self._host_requests = host_indices[: sum(lengths[:-2])].view(-1, lengths[0]).numpy().T
        self._host_rows = host_indices[sum(lengths[:-2]) :].view(2, -1).numpy()

    @property
    def nbytes(self) -> int:
        return self._block.nbytes

    def context(self, batch: int) -> Context:
        return Context(*(field[:batch] for field in self._context))

    def anchors(self, batch: int) -> Anchors:
        return Anchors(self._anchor_ids[:batch], self._anchor_rows[-batch:])

    def controls(self, batch: int) -> SamplingControls:
        return SamplingControls(*(field[:batch] for field in self._controls))

    def fill(self, batch: int, requests: Sequence[Request], rows: Rows) -> None:
        """For a step of `batch` requests. Padding points at the scratch slot, so its taps may stay stale."""
        if self._uploaded:
            self._uploaded.synchronize()  # the last copy may still be reading the pinned block
        self._host_requests[:] = _as_integers(Request(self._scratch_slot, start=0, last=-1, anchor=0))
        self._host_rows.T[:] = self._scratch_slot, 0
        if requests:
            self._host_requests[: len(requests)] = [_as_integers(request) for request in requests]
        if batch and not self._embedding.is_meta:
            self._host_anchor_rows[-batch:] = self._embedding.index_select(0, self._host_anchor_ids[:batch])
        count = len(rows.slots)
        self._host_rows[:, :count] = rows.slots, rows.positions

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
    """The temperature travels as its float64 bits."""
    return *request[:-1], *struct.unpack("q", struct.pack("d", request.temperature))

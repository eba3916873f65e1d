"""Picks the rows that the drafter's windows need out of vLLM's flat batch, and brings them to the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

_FACTS = 4  # int64 values for each request, which travel ahead of the rows


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One pass of the target, after sampling. R counts its requests; T, its rows, may include padding."""

    batch: Any  # vLLM's InputBatch
    taps: Sequence[torch.Tensor]  # [T, hidden] for each tapped layer, lowest first
    num_sampled: torch.Tensor  # [R]
    num_rejected: torch.Tensor  # [R]
    last_sampled: torch.Tensor  # [slots, 1], by `batch.idx_mapping`


class Kept(NamedTuple):
    """What one request kept of a pass."""

    row: int  # the request's place in the batch
    taps: torch.Tensor  # [rows, tap_width], on the host, until the next `fetch`
    position: int
    anchor: int | None  # None while its prefill is unfinished
    accepted: int | None  # None unless the pass verified drafts


class RowFetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.empty(0, dtype=torch.uint8)

    def fetch(self, target: Pass, order: Sequence[int], window: int) -> list[Kept]:
        """`order` indexes `target.taps`. It waits for the device once, or not at all if it needs no row."""
        drafts = _draft_counts(target.batch)
        spans = _needed_spans(target.batch, drafts, window)
        if not any(spans):
            return []
        packed = self._pack(target, [target.taps[index] for index in order], spans)
        facts, rows = _sections(self._download(packed), len(spans), target.taps[0].dtype)
        chunks = rows.view(sum(map(len, spans)), -1).split([len(span) for span in spans])
        kept = []
        for row, (chunk, end, rejected, sampled, anchor) in enumerate(
            zip(chunks, *facts.tolist(), strict=True)
        ):
            if len(chunk):
                taps = chunk[: len(chunk) - rejected][-window:]
                accepted = sampled - 1 if drafts[row] and sampled else None
                kept.append(
                    Kept(row, taps, end - rejected - len(taps), anchor if sampled else None, accepted)
                )
        return kept

    def _pack(self, target: Pass, taps: list[torch.Tensor], spans: list[range]) -> torch.Tensor:
        """Positions are read from the device: under async scheduling the host's count no rejections yet."""
        batch, count, total = target.batch, len(spans), sum(map(len, spans))
        row_bytes = sum(tap.shape[1] for tap in taps) * target.taps[0].element_size()
        packed = torch.empty(8 * _FACTS * count + total * row_bytes, dtype=torch.uint8, device=self._device)
        facts, rows = _sections(packed, count, target.taps[0].dtype)
        anchors = target.last_sampled.view(-1)[batch.idx_mapping]
        torch.stack([batch.seq_lens[:count], target.num_rejected, target.num_sampled, anchors], out=facts)
        if total == spans[-1].stop:  # every row, as in a batch that only decodes
            parts = [tap[:total] for tap in taps]
        else:
            wanted = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            index = torch.from_numpy(wanted).to(self._device, non_blocking=True)
            parts = [tap.index_select(0, index) for tap in taps]
        torch.cat(parts, dim=1, out=rows.view(total, -1))
        return packed

    def _download(self, packed: torch.Tensor) -> torch.Tensor:
        size = len(packed)
        if len(self._host) < size:
            capacity = 1 << size.bit_length()  # pinning is slow, so grow seldom
            self._host = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=packed.is_cuda)
        return self._host[:size].copy_(packed)


def _sections(packed: torch.Tensor, requests: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    split = 8 * _FACTS * requests
    return packed[:split].view(torch.int64).view(_FACTS, requests), packed[split:].view(dtype)


def _draft_counts(batch: Any) -> list[int]:
    counts = batch.num_draft_tokens_per_req
    return [0] * batch.num_reqs if counts is None else counts.tolist()


def _needed_spans(batch: Any, drafts: list[int], window: int) -> list[range]:
    """Each request's rows that may be in its window when it next drafts, from what the host knows.

    Only the device knows how many drafts were rejected, so their rows come along. Never more than a window
    of a prefill chunk is taken: with bounded replay, DeepSeek-V4.1 leaves the earlier rows zero.
    """
    edges = batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
    unread = (batch.prefill_len_np - batch.num_computed_prefill_tokens_np).tolist()  # before this pass
    spans = []
    for start, stop, drafted, prompt_rows in zip(edges[:-1], edges[1:], drafts, unread, strict=True):
        surely_kept = max(prompt_rows, stop - start - drafted)  # by then, counting from `start`
        spans.append(range(min(start + max(0, surely_kept - window), stop), stop))
    return spans

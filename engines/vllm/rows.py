"""Picks the rows that the drafter's windows need out of vLLM's flat batch, and brings them to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

# vLLM embeds every draft, its own -1 for an empty place included. So a missing draft is a real token, which
# the target judges like any other.
PADDING = 0

_FACTS = 5  # int64 values for each request, which travel ahead of the rows


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One pass of the target, after sampling. R counts its requests; T, its rows, may include padding."""

    batch: Any  # vLLM's InputBatch
    taps: Sequence[torch.Tensor]  # [T, hidden] for each tapped layer, lowest first
    num_sampled: torch.Tensor  # [R]
    num_rejected: torch.Tensor  # [R]
    last_sampled: torch.Tensor  # [slots, 1], by `batch.idx_mapping`
    temperatures: torch.Tensor | None = None  # [slots], of the drafts


class Kept(NamedTuple):
    """What one request kept of a pass."""

    request_id: str
    row: int  # the request's place in the batch
    taps: torch.Tensor  # [rows, tap_width], on the host
    position: int
    anchor: int | None  # None while its prefill is unfinished
    accepted: int | None  # None unless the pass verified drafts
    verified: int  # how many; adaptive verification may take fewer than were scheduled

    @property
    def stop(self) -> int:
        """The anchor's position."""
        return self.position + len(self.taps)


class Download(NamedTuple):
    has_arrived: Callable[[], bool]
    wait: Callable[[], list[Kept]]


class RowFetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def fetch(self, target: Pass, order: Sequence[int], window: int) -> list[Kept]:
        """`order` indexes `target.taps`. It waits for the device once, or not at all if it needs no row."""
        return self.start(target, order, window).wait()

    def start(self, target: Pass, order: Sequence[int], window: int) -> Download:
        """`fetch` without the wait. vLLM may reuse the pass's buffers at once."""
        batch, dtype = target.batch, target.taps[0].dtype
        request_ids, drafts = list(batch.req_ids), _draft_counts(batch)
        spans = _needed_spans(batch, drafts, window)
        if not any(spans):
            return Download(lambda: True, list)
        packed = self._pack(target, [target.taps[index] for index in order], spans)
        # A new tensor each time: torch keeps pinned memory, and reuses it only once its copy has ended.
        host = torch.empty_like(packed, device="cpu", pin_memory=packed.is_cuda)
        host.copy_(packed, non_blocking=True)
        copied = _mark_stream(self._device)

        def wait() -> list[Kept]:
            if copied:
                copied.synchronize()
            return _unpack(*_sections(host, len(spans), dtype), request_ids, drafts, spans, window)

        return Download(copied.query if copied else lambda: True, wait)

    def _pack(self, target: Pass, taps: list[torch.Tensor], spans: list[range]) -> torch.Tensor:
        """Positions are read from the device: under async scheduling the host's count no rejections yet."""
        batch, count, total = target.batch, len(spans), sum(map(len, spans))
        row_bytes = sum(tap.shape[1] for tap in taps) * target.taps[0].element_size()
        packed = torch.empty(8 * _FACTS * count + total * row_bytes, dtype=torch.uint8, device=self._device)
        facts, rows = _sections(packed, count, target.taps[0].dtype)
        anchors = target.last_sampled.view(-1)[batch.idx_mapping]
        lengths = batch.query_start_loc[: count + 1].diff()
        columns = [lengths, batch.seq_lens[:count], target.num_rejected, target.num_sampled, anchors]
        torch.stack(columns, out=facts)
        if total == spans[-1].stop:  # every row, as in a batch that only decodes
            parts = [tap[:total] for tap in taps]
        else:
            wanted = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            index = torch.from_numpy(wanted)
            # From pageable memory, even a non-blocking upload may wait for the stream.
            index = (index.pin_memory() if packed.is_cuda else index).to(self._device, non_blocking=True)
            parts = [tap.index_select(0, index) for tap in taps]
        torch.cat(parts, dim=1, out=rows.view(total, -1))
        return packed


def _mark_stream(device: torch.device) -> Any:
    """An event that follows the work queued so far. None on a CPU, which queues nothing."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _unpack(
    facts: torch.Tensor,
    rows: torch.Tensor,
    request_ids: list[str],
    drafts: list[int],
    spans: list[range],
    window: int,
) -> list[Kept]:
    lengths, *others = facts.tolist()
    # Under adaptive verification the host knows the verifying requests' rows only in total. They come first.
    sizes = [lengths[row] if drafts[row] else len(span) for row, span in enumerate(spans)]
    chunks = rows.view(sum(sizes), -1).split(sizes)
    kept = []
    for row, (chunk, end, rejected, sampled, anchor) in enumerate(zip(chunks, *others, strict=True)):
        if len(chunk):
            taps = chunk[: len(chunk) - rejected][-window:]
            accepted = sampled - 1 if drafts[row] and sampled else None
            position, verified = end - rejected - len(taps), 0 if accepted is None else accepted + rejected
            kept.append(
                Kept(request_ids[row], row, taps, position, anchor if sampled else None, accepted, verified)
            )
    return kept


def _sections(packed: torch.Tensor, requests: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    split = 8 * _FACTS * requests
    return packed[:split].view(torch.int64).view(_FACTS, requests), packed[split:].view(dtype)


def _draft_counts(batch: Any) -> list[int]:
    counts = batch.num_draft_tokens_per_req
    return [0] * batch.num_reqs if counts is None else counts.tolist()


def _needed_spans(batch: Any, drafts: list[int], window: int) -> list[range]:
    """Each request's rows that may be in its window when it next drafts, from what the host knows.

    Only the device knows how many drafts were rejected, so their rows come along. Never more than a window
    of a prefill chunk is taken.
    """
    edges = batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
    unread = (batch.prefill_len_np - batch.num_computed_prefill_tokens_np).tolist()  # before this pass
    spans = []
    for start, stop, drafted, prompt_rows in zip(edges[:-1], edges[1:], drafts, unread, strict=True):
        skipped = 0 if drafted else max(0, max(prompt_rows, stop - start) - window)
        spans.append(range(min(start + skipped, stop), stop))
    return spans

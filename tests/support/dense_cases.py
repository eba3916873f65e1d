"""Inputs for the dense family's ops, and the checks that the CPU's kernels and Triton's share."""

import math
import mmap
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.types import Context, GroupedAttention, Listing

from .fused_cases import Inputs, assert_matches, assert_same_bits


class Heads(NamedTuple):
    kv_heads: int
    group: int
    size: int  # of the values
    form: str = "qwen3"


class DenseInputs(Inputs):
    """Its sizes are `Heads`."""

    def layer(self, sliding_window=None, causal=False, window_per_row=False):
        size, heads = self.sizes.size, self.sizes.kv_heads * self.sizes.group
        frequencies = 1e6 ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
        frequencies = frequencies.to(self.device, torch.float32)
        norms = self.norm(size, eps=1e-2), self.norm(size, eps=1e-6)
        layer = GroupedAttention(*norms, frequencies, sliding_window, causal, window_per_row)
        some = frequencies[: max(size // 16, 3)]
        match self.sizes.form:
            case "sinks":
                return replace(layer, sinks=self.normal(heads, scale=2) + 2, value_scale=0.6)
            case "interleaved":
                return replace(layer, interleaved=True)
            case "partial":
                return replace(layer, frequencies=some)
            case "gemma" | "gemma-own":
                values = "keys" if self.sizes.form == "gemma" else "own"
                return replace(layer, values=values, value_norm=self.norm(size, eps=0.1), scale=0.07)
            case "latent" | "latent-halves":
                paired = replace(layer, frequencies=some, interleaved=self.sizes.form == "latent")
                return replace(paired, query_norm=None, values="latent", scale=0.2)
        return layer

    def projected(self, rows, layer, scale):
        channels = layer.head_size if layer.values == "keys" else layer.ring_channels
        return self.normal(rows, self.sizes.kv_heads * channels, scale=scale)

    def ring(self, slots, window, layer):
        shape = slots, window, self.sizes.kv_heads * layer.ring_channels
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)

    def attention(self, depth, spans, window, sliding_window=None, **mask):
        """`attend_grouped`'s arguments for requests that hold (start, last). Cells they don't see are NaN."""
        layer, rows, slots = self.layer(sliding_window, **mask), depth * len(spans), range(len(spans), 0, -1)
        ring = self.ring(len(spans) + 1, window, layer)
        for slot, (start, last) in zip(slots, spans, strict=True):
            seen = range(start, last + 1)[::-1][: (sliding_window or window) - layer.window_per_row][::-1]
            cells = self.indices([position % window for position in seen])
            ring[slot, cells] = self.normal(len(cells), ring.shape[2], scale=2, dtype=self.dtype)
        return (
            self.normal(rows, self.sizes.kv_heads * self.sizes.group * layer.head_size, scale=0.3),
            self.projected(rows, layer, scale=2),
            layer,
            ring,
            Context(self.indices(list(slots)), *(self.indices(ends) for ends in zip(*spans, strict=True))),
            self.indices([last + 1 + row for _, last in spans for row in range(depth)]),
        )


def untouched(shape, dtype):
    """A CPU tensor that takes no memory but for the small pages that get used. Linux only."""
    no_reserve = 0x4000
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | no_reserve)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def span(rows, last=1_048_570):
    return last - rows + 1, last


def per_row(rows, causal=False):
    return {"sliding_window": rows, "window_per_row": True, "causal": causal}


each_stored = pytest.mark.parametrize(
    "heads",
    [
        Heads(8, 4, 128),
        Heads(3, 1, 22),
        *(Heads(2, 1, 22, form) for form in ("interleaved", "partial", "gemma", "gemma-own")),
        *(Heads(1, 1, 40, form) for form in ("latent", "latent-halves")),
    ],
    ids=str,
)
# heads, depth, window, spans, mask. A span that starts after its last position is empty.
each_attention = pytest.mark.parametrize(
    ("heads", "depth", "window", "spans", "mask"),
    [
        pytest.param(Heads(2, 4, 128), 7, 200, [span(200), (0, -1), span(63, 230)], {}, id="8b"),
        pytest.param(Heads(1, 5, 80), 7, 70, [span(65), (90, 40)], {"causal": True}, id="group-of-5"),
        pytest.param(Heads(1, 1, 256), 1, 64, [span(64), span(1, 0)], {}, id="one-query"),
        pytest.param(Heads(1, 9, 64), 16, 40, [span(31)], {"causal": True}, id="many-queries"),
        pytest.param(Heads(3, 2, 22), 3, 1, [span(1), (0, -1)], {}, id="window-of-1"),
        pytest.param(Heads(1, 2, 96), 5, 99, [span(99), span(20)], {"sliding_window": 33}, id="sliding"),
        pytest.param(Heads(1, 2, 32), 2, 9, [span(9)], {"sliding_window": 33}, id="sliding-past-the-ring"),
        pytest.param(Heads(1, 2, 16), 4, 2100, [span(2099)], {"causal": True}, id="long"),
        pytest.param(
            Heads(1, 2, 16, "sinks"), 4, 150, [span(150), span(9)], per_row(131, True), id="per-row"
        ),
        pytest.param(Heads(1, 1, 16), 5, 9, [span(9)], per_row(3), id="window-within-the-block"),
        pytest.param(Heads(1, 2, 16), 3, 1, [span(1)], per_row(1), id="only-itself"),
        pytest.param(Heads(2, 1, 22, "partial"), 4, 9, [span(9)], per_row(3), id="partial"),
        pytest.param(
            Heads(1, 2, 16, "interleaved"), 3, 150, [span(150)], per_row(131, True), id="interleaved"
        ),
        pytest.param(Heads(1, 2, 512, "gemma"), 2, 20, [span(18)], {}, id="gemma"),
        pytest.param(Heads(2, 1, 300, "sinks"), 2, 9, [span(9)], {"sliding_window": 5}, id="wide"),
        pytest.param(Heads(1, 2, 160, "latent"), 2, 200, [span(140, 230), (90, 40)], {}, id="latent"),
    ],
)


def check_attention(ops, arguments, tolerance=2e-5):
    got = ops.attend_grouped(*arguments)
    assert got.isfinite().all()
    assert_matches(got, REFERENCE_OPS.attend_grouped(*arguments), tolerance=tolerance, stray_share=0.03)


def check_huge_scores(ops, device, dtype):
    """The peak climbs from tile to tile, and whole tiles vanish beside it."""
    arguments = DenseInputs(Heads(1, 2, 16), device, dtype).attention(2, [(0, 1099)], 1100)
    arguments[3][..., :16] *= torch.linspace(0, 100, 1100, device=device)[:, None]
    check_attention(ops, arguments, tolerance=5e-4)


def check_a_request_stands_alone(ops, device, dtype, rows, form):
    """Its bits are the same beside poisoned batch mates, in another slot, and in a ring of another size."""
    inputs, spans = (
        DenseInputs(Heads(*((2, 3) if form == "qwen3" else (1, 1)), 32, form), device, dtype),
        [span(4), span(rows), span(70)],
    )
    queries, kv, layer, ring, context, positions = inputs.attention(3, spans, rows + 9)
    kv[0, -1], ring[context.slots[2], spans[2][0] % (rows + 9), 0] = torch.nan, torch.nan
    together = ops.attend_grouped(queries, kv, layer, ring, context, positions)
    assert together.isnan().any(1).tolist() == [True] * 3 + [False] * 3 + [True] * 3

    held, roomy = torch.arange(spans[1][0], spans[1][1] + 1, device=device), inputs.ring(1, 5 * rows, layer)
    roomy[0, held % (5 * rows)] = ring[context.slots[1], held % (rows + 9)]
    own = Context(inputs.indices([0]), context.starts[1:2], context.lasts[1:2])
    assert_same_bits(
        ops.attend_grouped(queries[3:6], kv[3:6], layer, roomy, own, positions[3:6]), together[3:6]
    )


def check_pages(ops, device, dtype, rows, form):
    """Rows stored in scattered pages give the bits that they give in a ring, wherever the table wraps."""
    inputs, spans = DenseInputs(Heads(1, 2, 32, form), device, dtype), [span(rows), (0, -1), span(21, 40)]
    queries, kv, layer, ring, context, positions = inputs.attention(2, spans, rows)
    entries = rows // 16 + 2
    layout = torch.randperm(4 * entries, generator=torch.Generator().manual_seed(0)).view(4, -1).to(device)
    pool, table = inputs.ring(4 * entries, 16, layer), torch.full_like(layout, -1, dtype=torch.int32)
    for slot, (start, last) in zip(context.slots.tolist(), spans, strict=True):
        held = torch.arange(start, last + 1, device=device)
        pool[layout[slot, held // 16 % entries], held % 16] = ring[slot, held % rows]
        if len(ends := held[(held % 16 == 15) | (held == last)]):  # a row of each page, to list it
            slots, fresh = torch.full_like(ends, slot), inputs.projected(len(ends), layer, scale=2)
            ops.store_keys_and_values(fresh, layer, ring, slots, ends)
            pages = layout[slot, ends // 16 % entries]
            ops.store_keys_and_values(fresh, layer, pool, pages, ends, Listing(table, slots))
    paged = ops.attend_grouped(queries, kv, layer, pool, context, positions, table)
    assert paged.isfinite().all()
    same = assert_matches if ops is REFERENCE_OPS else assert_same_bits
    same(paged, ops.attend_grouped(queries, kv, layer, ring, context, positions))


def check_store(ops, heads, device, dtype):
    """Only the rows' own cells change, and the same way if the rows come one by one."""
    inputs = DenseInputs(heads, device, dtype)
    layer = inputs.layer()
    together, singly, expected = (inputs.ring(3, 11, layer) for _ in range(3))
    slots, positions = inputs.indices([2, 0, 0, 2]), inputs.indices([0, 10, 70_001, 2**24 + 3])
    kv = inputs.projected(4, layer, scale=3)
    ops.store_keys_and_values(kv, layer, together, slots, positions)
    REFERENCE_OPS.store_keys_and_values(kv, layer, expected, slots, positions)
    assert_matches(together, expected, stray_share=0.001)
    for row in (slice(index, index + 1) for index in range(4)):
        ops.store_keys_and_values(kv[row], layer, singly, slots[row], positions[row])
    assert_same_bits(singly, together)

"""Random inputs for the fused ops, at any size and on any device, the meta device included."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from dspark.exl3.formats import DenseMatrix
from dspark.fused.types import (
    CANDIDATES,
    Context,
    Convolution,
    Drafts,
    KvRecord,
    MarkovWeights,
    MixSite,
    Norm,
    Sampling,
    SamplingControls,
    Selector,
    Streams,
)


@dataclass(frozen=True)
class Sizes:
    hidden: int
    copies: int
    heads: int
    head_size: int
    rotary: int
    latent: int
    window: int
    experts: int
    top_k: int
    vocabulary: int
    draft_vocabulary: int
    rank: int


V41 = Sizes(5120, 4, 64, 512, 64, 1280, 128, 128, 3, 129280, 129280, 256)
GOLDEN = Sizes(128, 4, 4, 128, 64, 128, 16, 8, 3, 512, 512, 32)
SMALL = Sizes(576, 2, 4, 256, 64, 256, 256, 4, 2, 49152, 8192, 96)
AWKWARD = Sizes(203, 3, 5, 160, 96, 75, 21, 11, 4, 700, 333, 41)


class Inputs:
    """Seeded, and the same on every device."""

    def __init__(self, sizes, device, dtype, seed=0):
        self.sizes, self.device, self.dtype = sizes, torch.device(device), dtype
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, scale=1.0, dtype=torch.float32):
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return (scale * torch.randn(shape, generator=self._generator)).to(self.device, dtype)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def norm(self, *shape, eps=1e-20):
        return Norm(1 + self.normal(*shape, scale=0.2), eps)

    def record(self, kv_format):
        pairs = self.sizes.rotary // 2
        frequencies = 10000.0 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        return KvRecord(frequencies.to(self.device, torch.float32), kv_format)

    def streams(self, rows):
        copies, hidden = self.sizes.copies, self.sizes.hidden
        pre, post = self.normal(rows, copies).sigmoid(), 2 * self.normal(rows, copies).sigmoid()
        values = self.normal(rows, copies, hidden, dtype=self.dtype)
        return Streams(values, pre, post, self.normal(rows, copies, copies).softmax(2))

    def site(self, iterations=20):
        mixes, width = self.sizes.copies * (self.sizes.copies + 2), self.sizes.copies * self.sizes.hidden
        fn = self.normal(mixes, width, scale=width**-0.5)
        return MixSite(fn, self.normal(mixes), 1 + self.normal(3, scale=0.3), iterations, 1e-6)

    def closing_site(self):
        site, copies = self.site(), self.sizes.copies
        return MixSite(site.fn[:copies], site.base[:copies], site.scale[:1], 0, 1e-3)

    def attention(self, depth, spans):
        """`attend`'s arguments for requests that see (start, last). Every other ring cell is NaN."""
        sizes, rows = self.sizes, depth * len(spans)
        slots = range(len(spans), 0, -1)
        ring = torch.full((len(spans) + 1, sizes.window, sizes.head_size), torch.nan, device=self.device)
        for slot, (start, last) in zip(slots, spans, strict=True):
            cells = [position % sizes.window for position in range(start, last + 1)]
            ring[slot, self.indices(cells)] = self.normal(len(cells), sizes.head_size)
        return (
            self.normal(rows, sizes.heads * sizes.head_size, scale=2),
            self.normal(rows, sizes.head_size, dtype=self.dtype),
            ring.to(self.dtype),
            Context(self.indices(list(slots)), *(self.indices(ends) for ends in zip(*spans, strict=True))),
            self.indices([last + 1 + row for _, last in spans for row in range(depth)]),
            self.record("none").frequencies,
            self.normal(sizes.heads, scale=3),
        )

    def convolution(self, rows, hidden, depth, reach=2, group_size=1):
        return Convolution(
            self.normal(2, reach, hidden), self.normal(rows, 2 * reach * hidden // group_size), depth
        )

    def selector(self, tokens, rank, top_k):
        return Selector(*(self.normal(tokens, rank, dtype=torch.bfloat16) for _ in range(2)), top_k)

    def markov_weights(self, dtype=torch.bfloat16):
        sizes, target_ids = self.sizes, None
        if sizes.draft_vocabulary < sizes.vocabulary:
            target_ids = torch.arange(sizes.draft_vocabulary) * sizes.vocabulary // sizes.draft_vocabulary + 1
        home = "meta" if self.device.type == "meta" else "cpu"
        return MarkovWeights(
            self.normal(sizes.vocabulary, sizes.rank, dtype=dtype).to(home),
            DenseMatrix(
                self.normal(sizes.draft_vocabulary, sizes.rank, scale=sizes.rank**-0.5, dtype=dtype).to(home)
            ),
            self.normal(sizes.hidden + sizes.rank, scale=sizes.hidden**-0.5, dtype=dtype).to(home),
            target_ids,
        )

    def markov_call(self, batch, n_out):
        """The base logits, states and anchors."""
        sizes = self.sizes
        return (
            self.normal(batch * n_out, sizes.draft_vocabulary, scale=2),
            self.normal(batch * n_out, sizes.hidden, dtype=self.dtype),
            self.indices(
                [(sizes.vocabulary - 1 - 37 * request) % sizes.vocabulary for request in range(batch)]
            ),
        )


def run_markov(head, base, hidden, anchors, sampling=None):
    shape = len(anchors), len(base) // len(anchors)
    dtypes = torch.int64, torch.float32, torch.float32
    out = Drafts(*(torch.empty(shape, dtype=dtype, device=base.device) for dtype in dtypes))
    head(base, hidden, anchors, out, sampling)
    return out


def sampling_for(base, anchors):
    """A request's settings follow from its anchor. One that is a multiple of 32 is greedy."""
    shape = len(anchors), len(base) // len(anchors), CANDIDATES
    controls = SamplingControls(anchors + 7, anchors % CANDIDATES + 1, 0.5 + (anchors % 4).double())
    return Sampling(controls, anchors - 1, anchors.new_empty(shape), base.new_empty(shape))


def run_sampled(head, base, hidden, anchors):
    """The drafts' three fields, then the candidates and their probabilities."""
    sampling = sampling_for(base, anchors)
    return *run_markov(head, base, hidden, anchors, sampling), *sampling[2:]


def run_every_op(ops, inputs, head, *, batch=1, depth=5, n_out=5, kv_format="v4"):
    """Calls each op as a round does, for its launches: the values mean nothing."""
    sizes, dtype, rows = inputs.sizes, inputs.dtype, batch * depth
    record, norm, width = inputs.record(kv_format), inputs.norm(sizes.hidden), sizes.head_size
    queries, block_kv, ring, context, positions, *rest = inputs.attention(depth, [(0, 3)] * batch)
    ops.prescale_taps(inputs.normal(rows, 3 * sizes.hidden, dtype=dtype))
    ops.rms_norm(inputs.normal(rows, sizes.hidden), norm, dtype)
    rings = torch.stack([ring] * 3)
    ops.store_context(
        inputs.normal(rows, 3 * width), inputs.norm(3, width), record, rings, positions, positions
    )
    embedded = (
        inputs.normal(len(context.lasts), sizes.hidden, dtype=dtype),
        inputs.normal(sizes.hidden, dtype=dtype),
    )
    streams, output, _ = ops.open_block(*embedded, context.lasts, positions[:1], depth, sizes.copies, dtype)
    ops.enter_sublayer(streams, output, inputs.site(), norm)
    projected = inputs.normal(rows, sizes.latent + width)
    ops.split_query_and_kv(projected, inputs.norm(sizes.latent), inputs.norm(width), record, positions, dtype)
    ops.attend(queries, block_kv, ring, context, positions, *rest)
    ops.route(inputs.normal(rows, sizes.experts), inputs.normal(sizes.experts), sizes.top_k, 1.5)
    ops.close_block(streams, output, norm, depth, n_out)
    run_markov(head, *inputs.markov_call(batch, n_out))


def assert_matches(got, expected, *, tolerance=2e-5, stray_share=0.01):
    """fp32 agrees to `tolerance` of the largest value, with NaN in the same places.

    bf16 agrees bit for bit, but for the few values that a sum's order tips over a rounding step. A rounding
    left out or added would move far more of them.
    """
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    peak = expected.float().nan_to_num(0, 0, 0).abs().max().item()
    if got.dtype == torch.bfloat16:
        strays = (got != expected) & ~expected.isnan()
        assert strays.sum() <= 1 + stray_share * got.numel()
        tolerance = max(tolerance, 2**-7)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * peak, equal_nan=True)


def assert_same_bits(got, expected):
    for left, right in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)

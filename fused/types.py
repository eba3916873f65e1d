"""The values that ops pass to each other.

Shapes: B requests, R = B * depth block rows, C stream copies, H hidden size, D head size,
W window size, V target vocabulary, N draft vocabulary. "Activation" is the drafter's dtype.
Tensors are contiguous unless an op says otherwise, and indices are int64.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ..exl3.formats import Matrix
from ..exl3.interface import Reader

# The products that will read an op's normed or scaled rows. Only the Triton kernels use the hint.
Readers = Sequence[Reader]
KvFormat = Literal["v4", "v41", "none"]
LOG2_E = math.log2(math.e)
CANDIDATES = 32  # the most tokens that a sampled draft is drawn from


class Streams(NamedTuple):
    """A block's residual streams, and the fp32 mixes that will join the running sublayer to them."""

    values: Tensor  # activation [R, C, H]
    pre: Tensor  # [R, C]: collapses the streams for the NEXT sublayer
    post: Tensor  # [R, C]: spreads the sublayer's output over the streams
    combine: Tensor  # [R, C, C]: from the first stream index to the second


@dataclass(frozen=True)
class MixSite:
    """One sublayer's hyper-connection weights, in fp32."""

    fn: Tensor  # [2C + C*C, C*H]
    base: Tensor  # [2C + C*C]
    scale: Tensor  # [3]
    sinkhorn_iterations: int
    floor: float  # keeps mixes positive and Sinkhorn's divisions finite


@dataclass(frozen=True)
class Norm:
    gain: Tensor  # fp32 [width]
    eps: float


@dataclass(frozen=True)
class Gating:
    """g sigmoid(linear g + cubic g^3) (u + up_offset), of a gate g and an up u. The default is SwiGLU."""

    linear: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float | None = None  # first caps g from above, and u both ways


SWIGLU = Gating()


@dataclass(frozen=True)
class Sandwich:
    """Gemma's: a sublayer's output is normed before it joins the residual, and the sum may be scaled."""

    norm: Norm
    scalar: Tensor | None = None  # fp32 [1]


@dataclass(frozen=True)
class Convolution:
    """DFlash2's pair of causal convolutions down a block's rows, over T rows each.

    Side 0 takes a sublayer's input and side 1 its output. Row i weighs channel c of row i - t by
    base[side, t, c] + dynamic[i, side, t, c's group], and rows before its anchor count as zero.
    """

    base: Tensor  # fp32 [2, T, H]
    dynamic: Tensor  # fp32 [R, 2 * T * groups]
    depth: int


@dataclass(frozen=True)
class Selector:
    """DFlash2's: it rescores each row's `top_k` best tokens by the token before them."""

    predecessors: Tensor  # [V, rank], in the checkpoint's dtype
    successors: Tensor  # the same
    top_k: int  # from 2 to CANDIDATES


@dataclass(frozen=True)
class KvRecord:
    """How a normed KV vector is rotated and rounded."""

    frequencies: Tensor  # fp32 [rotary channels / 2], radians per position
    format: KvFormat


@dataclass(frozen=True)
class GroupedAttention:
    """One dense layer's attention: how its heads are normed and rotated, and what a block row may see."""

    query_norm: Norm | None  # as wide as the keys'
    key_norm: Norm  # [value size]
    frequencies: Tensor  # fp32 [P], radians per position. A head's first 2 P channels turn; a latent's last
    sliding_window: int | None  # every block row sees this many of the newest context rows; None for all
    causal: bool  # a block row sees no later one
    window_per_row: bool = False  # instead, a row at q sees the keys at k with |q - k| < sliding_window
    interleaved: bool = False  # channel 2j turns with 2j + 1, and not j with j + P
    # The values are projected beside the keys, or are the keys' own projection, or are the normed channels
    # of the finished keys. A latent's keys have 2 P more channels, which alone turn and are not normed.
    values: Literal["own", "keys", "latent"] = "own"
    value_norm: Norm | None = None
    scale: float | None = None  # of the scores; None for 1 / sqrt(D)
    value_scale: float = 1.0
    sinks: Tensor | None = None  # fp32 [heads]: one more score, unscaled, whose value is zero

    @property
    def value_size(self) -> int:
        return len(self.key_norm.gain)

    @property
    def head_size(self) -> int:
        return self.value_size + 2 * len(self.frequencies) * (self.values == "latent")

    @property
    def ring_channels(self) -> int:
        """For each KV head."""
        return self.head_size * (1 if self.values == "latent" else 2)

    @property
    def score_scale(self) -> float:
        """From a product to a score in base 2."""
        return LOG2_E * self.scale if self.scale else LOG2_E / math.sqrt(self.head_size)


class Context(NamedTuple):
    """Request b sees positions starts[b]..lasts[b] of its slot: at most W, and none if start > last."""

    slots: Tensor  # [B]
    starts: Tensor  # [B], at least 0
    lasts: Tensor  # [B], at least -1


class Listing(NamedTuple):
    """Where a store notes the pages that it writes, so that a new page needs no upload of its own.

    With pages of P rows, position p of a slot is row p % P of page table[slot, p // P % entries]. So a
    slot's pages form a ring of entries * P cells.
    """

    table: Tensor  # int32 [slots, entries]
    slots: Tensor  # [rows]


class Drafts(NamedTuple):
    ids: Tensor  # int64 [B, n_out], in the target's vocabulary
    confidences: Tensor  # fp32 [B, n_out]
    margins: Tensor  # fp32 [B, n_out]


class SamplingControls(NamedTuple):
    seeds: Tensor  # [B]
    top_ks: Tensor  # [B], from 1 to CANDIDATES
    temperatures: Tensor  # float64 [B], positive


class Draw(NamedTuple):
    """One block row's sampled drafts and what they were drawn from, in target ids."""

    picks: Tensor  # [B]
    candidate_ids: Tensor  # [B, CANDIDATES]
    probabilities: Tensor  # fp32 [B, CANDIDATES], zero past top_k


class Sampling(NamedTuple):
    """How a block's drafts are drawn, and the tensors that get what they were drawn from."""

    controls: SamplingControls
    lasts: Tensor  # [B], as in Context: the noise depends on a draft's position
    candidate_ids: Tensor  # [B, n_out, CANDIDATES]
    probabilities: Tensor  # fp32 [B, n_out, CANDIDATES]

    def write(self, draws: Sequence[Draw], ids: Tensor) -> None:
        """Stores each block row's draw, with its picks in ids [B, n_out]."""
        fields = ids, self.candidate_ids, self.probabilities
        for field, per_row in zip(fields, zip(*draws, strict=True), strict=True):
            torch.stack(per_row, 1, out=field)


@dataclass(frozen=True)
class MarkovWeights:
    """On the CPU, in the checkpoint's dtypes and format."""

    embedding: Tensor  # [V, rank]
    projection: Matrix  # from rank to N
    confidence: Tensor  # [H + rank]
    target_ids: Tensor | None = None  # [N], ascending; None when the vocabulary is not pruned
    cached_tokens: Sequence[int] = ()  # distinct target ids whose bias rows are worth keeping
    confidence_bias: Tensor | None = None  # [1]

    def confidence_with_bias(self) -> Tensor:
        """fp32 [H + rank + 1]"""
        bias = self.confidence.new_zeros(1) if self.confidence_bias is None else self.confidence_bias
        return torch.cat([self.confidence.float(), bias.float()])


class MarkovHead(Protocol):
    """Picks a block's drafts in order, biasing each row's logits by the token before it."""

    @property
    def nbytes(self) -> int:
        """Resident bytes, without the row cache."""

    @property
    def cache_nbytes(self) -> int: ...

    def bias(self, tokens: Tensor) -> Tensor:
        """[n] target ids to their fp32 [n, N] bias rows. A step on a card never needs them whole."""

    def __call__(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        """Fills `out` from fp32 logits [B * n_out, N] and activation states [B * n_out, H].

        Ties go to the lowest id. If a row has a NaN or infinite logit, its margin is NaN and its id is
        still a valid one. With `sampling`, each id is drawn instead, as `sample_draft` draws it.
        """

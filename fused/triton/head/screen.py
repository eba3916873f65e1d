"""Rules tokens out of a position's top two, reading a quarter of the Markov projection's bytes.

With a 4-bit sketch s of a token's weights w, its bias e.w lies within |e| |w - s| of e.s. That gives every
token a ceiling on its logit. Each program also scores its likeliest token from the real weights, for a floor.
A token whose ceiling is under the second-highest floor cannot be in the top two, and the scan passes it by.
For a sampled draft, the 32nd-highest floor does the same for its 32 candidates.
Every logit that counts still comes from the scan, so neither the sketch nor the row cache, which only gives
tighter ceilings for less reading, can change a result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..numerics import INF, TILE, rounded
from .scan import best_of, biased, load_factors, previous_tokens

# An fp32 sum of n products errs by at most n * 2^-23 of their magnitudes, in any order, and even where it
# truncates, as tensor cores do. This is 32 times that, which covers the bounds' own roundings too.
_ERROR_PER_TERM = tl.constexpr(2.0**-18)
_TINY = tl.constexpr(1e-30)  # covers flushed subnormals
_TAME = tl.constexpr(1e38)  # a sum of terms whose magnitudes total less cannot overflow
_SKETCH_ROWS = 4096  # at a time, to keep loading's peak memory low


class Sketch(NamedTuple):
    """A byte b codes two ranks: b itself one in the first half, and 16 * (b & 15) - 120 one in the second."""

    codes: Tensor  # int8 [N, half the padded rank]
    scales: Tensor  # fp32 [N]: weights per unit of code
    errors: Tensor  # fp32 [N]: at least |w - s|, plus what rounding can add for each unit of |e|


def sketch_projection(projection: Tensor) -> Sketch:
    half = max(triton.next_power_of_2(projection.shape[1]) // 2, 32)  # an int8 product needs 32 terms
    parts = [_sketch_rows(rows, half) for rows in projection.split(_SKETCH_ROWS)]
    return Sketch(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def _sketch_rows(rows: Tensor, half: int) -> Sketch:
    weights = torch.nn.functional.pad(rows.float(), (0, 2 * half - rows.shape[1]))
    scales = weights.abs().amax(1, keepdim=True).clamp(min=_TINY.value) / 128
    exact = weights / scales
    first, second = exact.nan_to_num(0, 0, 0).split(half, 1)
    low = ((second + 120) / 16).round().clamp(0, 15)
    first = 16 * ((first - low) / 16).round().clamp(-8, 7) + low
    miss = (exact - torch.cat([first, 16 * low - 120], 1)).norm(dim=1)  # NaN if a weight is not finite
    rounding = _ERROR_PER_TERM.value * 2 * half
    errors = (miss + rounding * (miss + exact.norm(dim=1))) * scales[:, 0]
    return Sketch(first.to(torch.int8), scales[:, 0], errors)


@triton.jit
def _quantise(
    first: tl.tensor, second: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The halves of e as int8, their unit, |e|, and the most that their rounding can move e.s per scale."""
    peak = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
    unit = tl.maximum(peak, _TINY) / 127.0
    first, second = first / unit, second / unit
    first_codes, second_codes = tl.floor(first + 0.5), tl.floor(second + 0.5)
    length = tl.sqrt(tl.sum(first * first + second * second, 1, keep_dims=True))
    first, second = first - first_codes, second - second_codes
    missed = tl.sum(first * first + second * second, 1, keep_dims=True)
    drift = 129.0 * tl.sqrt(missed * (2 * first.shape[1]))  # no code passes 128
    return first_codes.to(tl.int8), second_codes.to(tl.int8), unit, length * unit, drift * unit


@triton.jit
def _multiply_add(column: tl.tensor, row: tl.tensor, total: tl.tensor) -> tl.tensor:
    """As one operation it stays in the layout of `total`. A separate product goes through shared memory."""
    return tl.fma(column.broadcast_to(total.shape), row.broadcast_to(total.shape), total)


@triton.jit
def _floor(embedded: tl.tensor, weights: tl.tensor, base: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """At most the logit that the scan will find, from one row of weights for each request."""
    products = embedded * weights.to(tl.float32)
    magnitude = tl.sum(tl.abs(products), 1)
    doubt = magnitude * (_ERROR_PER_TERM * products.shape[1]) + _TINY
    logit = biased(base, tl.sum(products, 1) - doubt, dtype)
    return tl.where(tl.abs(base) + magnitude < _TAME, logit, -INF)  # a draw counts an overflow as zero


@triton.jit(
    do_not_specialize=["batch", "n_out", "position"], do_not_specialize_on_alignment=["anchors", "drawn"]
)
def screen_kernel(
    anchors: tl.tensor,
    drawn: tl.tensor,
    tops: tl.tensor,
    picks: tl.tensor,
    target_ids: tl.tensor,
    embedding: tl.tensor,
    projection: tl.tensor,
    base: tl.tensor,
    ceilings: tl.tensor,
    floors: tl.tensor,
    batch: tl.tensor,
    n_out: tl.tensor,
    position: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    errors: tl.tensor,
    cache_rows: tl.tensor,
    cache: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    SCANNERS: tl.constexpr,
    HALF_RANK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Fills ceilings [B, N] and floors [B, programs] for one position. A ceiling is never NaN."""
    dtype: tl.constexpr = ceilings.dtype.element_ty
    requests = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, logit_rows = requests < batch, base + (requests * n_out + position) * N
    previous = previous_tokens(
        anchors, drawn, tops, picks, target_ids, requests, live, n_out, position, SCANNERS
    )
    half = tl.arange(0, HALF_RANK)
    first, second, unit, length, drift = _quantise(
        rounded(load_factors(embedding, previous, live, half, RANK), dtype),
        rounded(load_factors(embedding, previous, live, HALF_RANK + half, RANK), dtype),
    )
    centre = 120 * tl.sum(second.to(tl.int32), 1, keep_dims=True)
    sketched = N  # tokens
    if cache is not None:
        cache_row = tl.load(cache_rows + previous, live, other=0).to(tl.int64)
        sketched = tl.where(tl.min(cache_row) < 0, N, 0)

    likeliest = tl.full((TILE, TOKENS), -INF, tl.float32)
    likeliest_runs = tl.full((TILE, TOKENS), 0, tl.int32) + tl.program_id(1)
    for run in tl.range(tl.program_id(1), (N + TOKENS - 1) // TOKENS, tl.num_programs(1), num_stages=3):
        tokens = run * TOKENS + tl.arange(0, TOKENS)[None, :]
        wanted = live[:, None] & (tokens < N)
        packed = tl.load(codes + tokens * HALF_RANK + half[:, None], tokens < sketched, other=0)
        scale, error = (
            tl.load(scales + tokens, tokens < N, other=0.0),
            tl.load(errors + tokens, tokens < N, other=0.0),
        )
        logits = tl.load(logit_rows[:, None] + tokens, wanted, other=-INF)
        total = tl.dot(first, packed) + 16 * tl.dot(second, packed & 15) - centre
        estimate = total.to(tl.float32) * unit * scale
        upper = _multiply_add(length, error, _multiply_add(drift, scale, estimate))
        if cache is not None:
            hit = cache_row[:, None] >= 0
            cached = tl.load(cache + cache_row[:, None] * N + tokens, wanted & hit, other=0.0).to(tl.float32)
            # Allows for the row's rounding, and for two different orders of summation.
            upper = tl.where(hit, cached + tl.abs(cached) * (1 / 128) + (upper - estimate) * (1 / 8), upper)
            estimate = tl.where(hit, cached, estimate)
        # The scan must see any logit that could be NaN or infinite, of either sign.
        tame = tl.abs(logits) + tl.abs(estimate) + tl.abs(upper) < _TAME
        ceiling = tl.where(tame, biased(logits, upper + _TINY, dtype), INF)
        tl.store(ceilings + requests[:, None] * N + tokens, ceiling.to(dtype), wanted)
        likelier = logits + estimate > likeliest
        likeliest = tl.where(likelier, logits + estimate, likeliest)
        likeliest_runs = tl.where(likelier, run, likeliest_runs)

    # Whatever the logits hold, this token is in range and is this program's own.
    _, token = best_of(likeliest, likeliest_runs * TOKENS + tl.arange(0, TOKENS)[None, :])
    ranks = tl.arange(0, PADDED_RANK)
    floor = _floor(
        rounded(load_factors(embedding, previous, live, ranks, RANK), dtype),
        load_factors(projection, token, live, ranks, RANK),
        tl.load(logit_rows + token, live, other=0.0),
        dtype,
    )
    tl.store(floors + requests * tl.num_programs(1) + tl.program_id(1), floor, live)

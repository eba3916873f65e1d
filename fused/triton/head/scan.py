"""The Markov head's exact kernels: biased logits, their top two, and the drafts.

A scan program leaves its best two logits in tops [B * n_out, 2, SCANNERS], and the token of the best in
picks [B * n_out, SCANNERS]. A logit that is NaN or infinite counts as +inf. So no maximum ever meets a NaN,
the pick stays in range, and a best logit of +inf marks the row as failed.

For sampled drafts it also leaves a shortlist, and a row follows the token in drawn [B * n_out], not the best.
"""

import triton
import triton.language as tl

from ..numerics import INF, TILE, exact_dot, rounded, sigmoid
from .shortlists import KEPT, admit, candidates_bar, empty_lists, keys_of


@triton.jit
def best_of(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value, and the lowest token that has it."""
    best = tl.max(values, 1)
    return best, tl.min(tl.where(values == best[:, None], tokens, 0x7FFFFFFF), 1)


@triton.jit
def _top_two(
    bests: tl.tensor, seconds: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges the columns' best and second-best values; `tokens` are those of the best."""
    best, token = best_of(bests, tokens)
    return best, tl.max(tl.where(tokens == token[:, None], seconds, bests), 1), token


@triton.jit
def _draft(
    tops: tl.tensor,
    picks: tl.tensor,
    target_ids: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    SCANNERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The target ids and margins of rows that have been scanned."""
    scanners = tl.arange(0, triton.next_power_of_2(SCANNERS))[None, :]
    wanted = live[:, None] & (scanners < SCANNERS)
    bests = tops + rows[:, None] * (2 * SCANNERS) + scanners
    best, second, token = _top_two(
        tl.load(bests, wanted, other=-INF),
        tl.load(bests + SCANNERS, wanted, other=-INF),
        tl.load(picks + rows[:, None] * SCANNERS + scanners, wanted, other=0),
    )
    ids = token.to(tl.int64)
    if target_ids is not None:
        ids = tl.load(target_ids + ids)
    return ids, tl.where(best < INF, best - second, float("nan"))


@triton.jit
def previous_tokens(
    anchors: tl.tensor,
    drawn: tl.tensor,
    tops: tl.tensor,
    picks: tl.tensor,
    target_ids: tl.tensor,
    requests: tl.tensor,
    live: tl.tensor,
    n_out: tl.tensor,
    position: tl.tensor,
    SCANNERS: tl.constexpr,
) -> tl.tensor:
    """The anchors at position 0, and after it the last position's drafts."""
    if position == 0:
        tokens = tl.load(anchors + requests, live, other=0)
    elif drawn is not None:
        tokens = tl.load(drawn + requests * n_out + position - 1, live, other=0)
    else:
        tokens = _draft(tops, picks, target_ids, requests * n_out + position - 1, live, SCANNERS)[0]
    return tokens


@triton.jit
def load_factors(
    table: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, ranks: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    """[tokens, ranks] of the embedding or the projection, with zeros for padding."""
    cells = table + tokens.to(tl.int64)[:, None] * RANK + ranks[None, :]
    return tl.load(cells, wanted[:, None] & (ranks[None, :] < RANK), other=0.0)


@triton.jit
def biased(base: tl.tensor, bias: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The logit. Rounding keeps order, so a bound on the bias gives a bound on the logit."""
    return rounded(rounded(base, dtype) + rounded(bias, dtype), dtype)


@triton.jit
def _bias(
    embedded: tl.tensor, projection: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    weights = load_factors(projection, tokens, wanted, tl.arange(0, embedded.shape[1]), RANK)
    return exact_dot(embedded, weights.T, tl.zeros((TILE, tokens.shape[0]), tl.float32))


@triton.jit
def _bar(
    floors: tl.tensor, requests: tl.tensor, live: tl.tensor, SCREENERS: tl.constexpr, SAMPLED: tl.constexpr
) -> tl.tensor:
    """A logit that two different tokens of each request reach, or for a draw, all its candidates."""
    screeners = tl.arange(0, triton.next_power_of_2(SCREENERS))[None, :]
    known = live[:, None] & (screeners < SCREENERS)
    floor = tl.load(floors + requests[:, None] * SCREENERS + screeners, known, other=-INF)
    return candidates_bar(floor) if SAMPLED else _top_two(floor, -INF, screeners)[1]


@triton.jit
def _contenders(
    ceilings: tl.tensor,
    bar: tl.tensor,
    requests: tl.tensor,
    live: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    """Which of [steps, lanes] tokens may reach the bar of some request."""
    wanted = live[:, None, None] & (tokens[None, :, :] < N)
    ceiling = tl.load(ceilings + requests[:, None, None] * N + tokens[None, :, :], wanted, other=0.0)
    return tl.max((wanted & (ceiling.to(tl.float32) >= bar[:, None, None])).to(tl.int32), 0)


@triton.jit(
    do_not_specialize=["batch", "n_out", "position"], do_not_specialize_on_alignment=["anchors", "drawn"]
)
def scan_kernel(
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
    lists: tl.tensor,
    leaders: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    SCANNERS: tl.constexpr,
    SCREENERS: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    """The top two of one position's logits, for a tile of requests and STEPS runs of LANES tokens.

    Programs take runs in turn, because the likely tokens crowd the low ids. Each lane visits only its
    contenders, in rising order, so a few scattered ones take a single product.
    """
    dtype: tl.constexpr = tl.bfloat16 if BF16 else tl.float32
    requests = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, rows = requests < batch, requests * n_out + position
    previous = previous_tokens(
        anchors, drawn, tops, picks, target_ids, requests, live, n_out, position, SCANNERS
    )
    embedded = load_factors(embedding, previous, live, tl.arange(0, PADDED_RANK), RANK).to(dtype)

    steps, firsts = tl.arange(0, STEPS)[:, None], tl.program_id(1) * LANES + tl.arange(0, LANES)
    owned = steps * (SCANNERS * LANES) + firsts[None, :]
    contenders = (owned < N).to(tl.int32)
    bar = tl.full((TILE,), -INF, tl.float32)
    if ceilings is not None:
        bar = _bar(floors, requests, live, SCREENERS, drawn is not None)
        contenders = _contenders(ceilings, bar, requests, live, owned, N)
    pending = tl.sum(contenders << steps, 0)

    bests, seconds = tl.full((TILE, LANES), -INF, tl.float32), tl.full((TILE, LANES), -INF, tl.float32)
    best_tokens, kept = tl.zeros((TILE, LANES), tl.int32), empty_lists(TILE)
    for _ in range(tl.max(tl.sum(contenders, 0))):
        wanted, lowest_bit = pending != 0, pending & -pending
        pending ^= lowest_bit
        step = tl.maximum((lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, 0)
        tokens = step * (SCANNERS * LANES) + firsts
        scored = live[:, None] & wanted[None, :]
        logits = tl.load(base + rows[:, None] * N + tokens[None, :], scored, other=0.0)
        logits = biased(logits, _bias(embedded, projection, tokens, wanted, RANK), dtype)
        if drawn is not None:
            kept = admit(kept, keys_of(logits, tokens[None, :], scored, bar[:, None]))
        logits = tl.where(scored, tl.where(tl.abs(logits) < INF, logits, INF), -INF)
        best_tokens = tl.where(logits > bests, tokens[None, :], best_tokens)
        seconds = tl.maximum(seconds, tl.minimum(bests, logits))
        bests = tl.maximum(bests, logits)

    best, second, token = _top_two(bests, seconds, best_tokens)
    tl.store(tops + rows * (2 * SCANNERS) + tl.program_id(1), best, live)
    tl.store(tops + rows * (2 * SCANNERS) + SCANNERS + tl.program_id(1), second, live)
    tl.store(picks + rows * SCANNERS + tl.program_id(1), token, live)
    if drawn is not None:
        own = requests * SCANNERS + tl.program_id(1)
        tl.store(lists + own[:, None] * KEPT + tl.arange(0, KEPT)[None, :], kept, live[:, None])
        tl.store(leaders + own, tl.max(kept, 1), live)


@triton.jit(do_not_specialize_on_alignment=["anchors", "drawn", "ids", "confidences", "margins"])
def finish_drafts_kernel(
    anchors: tl.tensor,
    drawn: tl.tensor,
    tops: tl.tensor,
    picks: tl.tensor,
    target_ids: tl.tensor,
    embedding: tl.tensor,
    hidden: tl.tensor,
    confidence_weights: tl.tensor,
    ids: tl.tensor,
    confidences: tl.tensor,
    margins: tl.tensor,
    H: tl.constexpr,
    RANK: tl.constexpr,
    SCANNERS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    position, n_out = tl.program_id(1), tl.num_programs(1)
    live, row = request >= 0, request * n_out + position
    channels, ranks = tl.arange(0, triton.next_power_of_2(H)), tl.arange(0, triton.next_power_of_2(RANK))
    state = load_factors(hidden, row, live, channels, H).to(tl.float32)
    state *= tl.load(confidence_weights + channels, channels < H, other=0.0)[None, :]
    embedding_weights = tl.load(confidence_weights + H + ranks, ranks < RANK, other=0.0)[None, :]

    previous = previous_tokens(
        anchors, drawn, tops, picks, target_ids, request, live, n_out, position, SCANNERS
    )
    embedded = rounded(load_factors(embedding, previous, live, ranks, RANK), hidden.dtype.element_ty)
    draft, margin = _draft(tops, picks, target_ids, row, live, SCANNERS)
    if drawn is None:
        tl.store(ids + row, draft)
    tl.store(margins + row, margin)
    score = tl.sum(state, 1) + tl.sum(embedded * embedding_weights, 1)
    tl.store(confidences + row, sigmoid(score + tl.load(confidence_weights + H + RANK)))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["previous"])
def bias_kernel(
    previous: tl.tensor,
    embedding: tl.tensor,
    projection: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    LANES: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    """Whole bias rows, by the scan's own product."""
    dtype: tl.constexpr = tl.bfloat16 if BF16 else tl.float32
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tokens = tl.program_id(1) * LANES + tl.arange(0, LANES)
    live, wanted = rows < count, tokens < N
    sources = tl.load(previous + rows, live, other=0)
    embedded = load_factors(embedding, sources, live, tl.arange(0, PADDED_RANK), RANK).to(dtype)
    bias = _bias(embedded, projection, tokens, wanted, RANK).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * N + tokens[None, :], bias, live[:, None] & wanted[None, :])

"""The sequential Markov head.

Each position's scan leaves a best and a second-best logit for each of its programs. Whoever needs the
position's token reduces those, so a position takes one launch. A large projection is screened first (see
`screen`), which takes a second launch and spares the scan nearly all of its reading. A sampled
draft takes one more, which draws from the scan's shortlists.
"""

import torch
import triton
from torch import Tensor

from ...exl3.formats import DenseMatrix, Matrix
from ...exl3.interface import Backend
from ..shapes import check_shape
from ..types import Drafts, Draw, MarkovWeights, Sampling
from .head.scan import bias_kernel, finish_drafts_kernel, scan_kernel
from .head.screen import screen_kernel, sketch_projection
from .launching import empty, launch, row_warps
from .numerics import TILE
from .sampling import draw_from, empty_shortlists

# A screen saves three quarters of the reading, and costs about as long as reading 6 MiB.
SCREEN_FROM_BYTES = 8 << 20
_PROGRAMS = 128  # each keeps 32 KiB of loads in flight, which fills a card's memory bus
_MOST_STEPS = 16  # of one scan program: they are the bits of a mask
_SCREEN_TOKENS = 64  # per step
_DECODED_AT_ONCE = 8192  # tokens


class MarkovHead:
    """See the protocol of the same name. The back end is unused: the products are part of these kernels."""

    def __init__(
        self, weights: MarkovWeights, backend: Backend, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._embedding = weights.embedding.to(device).contiguous()
        tensor_cores = dtype == torch.bfloat16
        self._projection = _as_floats(weights.projection, device, dtype)
        self._confidence = weights.confidence_with_bias().to(device)
        self._target_ids = None if weights.target_ids is None else weights.target_ids.to(device).contiguous()
        self._tokens, rank = self._projection.shape
        check_shape("embedding", self._embedding, len(self._embedding), rank)
        padded_rank = max(triton.next_power_of_2(rank), 16)
        self._lanes = min(max((16384 if tensor_cores else 4096) // padded_rank, 16), 64)
        self._sizes = {"N": self._tokens, "RANK": rank, "PADDED_RANK": padded_rank}
        runs = triton.cdiv(self._tokens, self._lanes)
        self._steps = min(triton.next_power_of_2(triton.cdiv(runs, _PROGRAMS)), _MOST_STEPS)
        self._scanners = triton.cdiv(runs, self._steps)

        screened = bool(weights.cached_tokens) or self._projection.nbytes >= SCREEN_FROM_BYTES
        self._sketch = sketch_projection(self._projection) if screened else None
        self._screeners = min(triton.cdiv(self._tokens, _SCREEN_TOKENS), _PROGRAMS) if screened else 0
        self._cache_rows: Tensor | None = None  # int32 [V]: a token's row in the cache, or -1
        self._cache: Tensor | None = None  # activation [cached tokens, N]
        if weights.cached_tokens:
            self._fill_cache(torch.tensor(weights.cached_tokens, device="cpu"))

    @property
    def nbytes(self) -> int:
        tensors = (self._embedding, self._projection, self._confidence, self._target_ids)
        return sum(tensor.nbytes for tensor in (*tensors, *(self._sketch or ())) if tensor is not None)

    @property
    def cache_nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self._cache_rows, self._cache) if tensor is not None)

    def bias(self, tokens: Tensor) -> Tensor:
        rows = empty(self._projection, len(tokens), self._tokens)
        self._write_bias(tokens.contiguous(), rows)
        return rows

    def __call__(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        (batch, n_out), width = out.ids.shape, len(self._confidence) - 1 - self._sizes["RANK"]
        check_shape("base", base, batch * n_out, self._tokens)
        check_shape("hidden", hidden, batch * n_out, width)
        check_shape("anchors", anchors, batch)
        check_shape("confidences", out.confidences, batch, n_out)
        check_shape("margins", out.margins, batch, n_out)
        tops = empty(base, batch * n_out, 2, self._scanners)
        picks = empty(base, batch * n_out, self._scanners, dtype=torch.int32)
        shortlists = empty_shortlists(base, batch, self._scanners) if sampling else None
        chain = (anchors, out.ids if sampling else None, tops, picks, self._target_ids, self._embedding)
        ceilings = floors = None
        if self._sketch is not None:
            ceilings = empty(base, batch, self._tokens, dtype=self._dtype)
            floors = empty(base, batch, self._screeners)
        # Tiles come first in the grid, so that those reading the same weights run side by side.
        tiles = triton.cdiv(batch, TILE.value)
        for position in range(n_out):
            shared = (*chain, self._projection, base, ceilings, floors, batch, n_out, position)
            if self._sketch is not None:
                launch(
                    screen_kernel,
                    (tiles, self._screeners),
                    *(*shared, *self._sketch, self._cache_rows, self._cache),
                    **self._sizes,
                    SCANNERS=self._scanners,
                    HALF_RANK=self._sketch.codes.shape[1],
                    TOKENS=_SCREEN_TOKENS,
                    num_warps=4,
                    maxnreg=255,  # or ptxas spills a few at some sizes, for programs that never come
                )
            launch(
                scan_kernel,
                (tiles, self._scanners),
                *(*shared, *(shortlists or (None, None))),
                **self._sizes,
                SCANNERS=self._scanners,
                SCREENERS=self._screeners,
                STEPS=self._steps,
                LANES=self._lanes,
                BF16=self._dtype == torch.bfloat16,
                num_warps=4,  # two programs then fit an SM at any register count
                num_stages=1,
                maxnreg=255,  # as above
            )
            if sampling and shortlists:
                draws = Draw(out.ids, sampling.candidate_ids, sampling.probabilities)
                noise = position, sampling.controls, sampling.lasts
                draw_from(shortlists, self._lanes, *noise, self._target_ids, draws)
        launch(
            finish_drafts_kernel,
            (batch, n_out),
            *(*chain, hidden, self._confidence, *out),
            H=width,
            RANK=self._sizes["RANK"],
            SCANNERS=self._scanners,
            num_warps=min(row_warps(width), 8),
        )

    def _fill_cache(self, tokens: Tensor) -> None:
        device, vocabulary = self._projection.device, len(self._embedding)
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError(f"the Markov cache can hold only tokens from 0 to {vocabulary - 1}")
        rows = torch.full((vocabulary,), -1, dtype=torch.int32, device="cpu")
        rows[tokens] = torch.arange(len(tokens), dtype=torch.int32, device="cpu")
        self._cache_rows = rows.to(device)
        self._cache = empty(self._projection, len(tokens), self._tokens, dtype=self._dtype)
        if device.type != "meta":
            self._write_bias(tokens.to(device), self._cache)

    def _write_bias(self, tokens: Tensor, rows: Tensor) -> None:
        launch(
            bias_kernel,
            (triton.cdiv(len(tokens), TILE.value), triton.cdiv(self._tokens, self._lanes)),
            *(tokens, self._embedding, self._projection, rows, len(tokens)),
            **self._sizes,
            LANES=self._lanes,
            BF16=self._dtype == torch.bfloat16,
            num_warps=8,
        )


def _as_floats(projection: Matrix, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A quantised projection is decoded once. A step reads its 4-bit sketch, and only a few of these rows."""
    if isinstance(projection, DenseMatrix):
        return projection.weight.to(device, dtype if dtype == torch.bfloat16 else None).contiguous()
    floats = torch.empty(projection.out_features, projection.in_features, dtype=dtype, device=device)
    for start in () if floats.is_meta else range(0, len(floats), _DECODED_AT_ONCE):
        stop = start + _DECODED_AT_ONCE
        floats[start:stop] = projection.slice_outputs(start, stop).dequantize()
    return floats

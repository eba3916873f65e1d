"""Floats to EXL3: scale and rotate until the weights look Gaussian, then search each tile's trellis."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._format import (
    BLOCK,
    CODEBOOK_RMS,
    TILE,
    check_rate,
    codebook_values,
    hadamard,
    pack_states,
    padded,
    tile_cells,
)
from ._matrices import Codebook, Exl3Matrix
from ._native._viterbi import nearest_states

_DAMPING = 0.025  # of the Hessian's mean diagonal
_FEEDBACK_GROWTH = {1: 1.08, 1.5: 1.04, 2: 1.018}  # by rate: how error feedback inflates the targets
_TILES_PER_THREAD = 128  # between progress reports, which is also when Ctrl-C is seen


@torch.no_grad()
def quantize_matrix(
    weight: Tensor,
    bits: float,
    *,
    codebook: Codebook = "mul1",
    seed: int = 0,
    hessian: Tensor | None = None,
    progress: Callable[[int], None] | None = None,
) -> Exl3Matrix:
    """Quantises `weight` [out, in] on the CPU. The result depends on the seed, not on the thread count.

    `hessian` [in, in] is the mean of x^T x over typical inputs. With it, each band of inputs makes up for
    the errors of those before it (LDLQ), which lowers the error in the outputs rather than the weights.
    `progress` is called with the number of weights just finished; the calls add up to `weight.numel()`.
    """
    check_rate(bits, codebook)
    _check_inputs(weight, hessian)
    out_features, in_features = weight.shape
    generator = torch.Generator().manual_seed(seed)
    inner, suh, svh = _rotate(weight.to("cpu", torch.float32).T, generator)
    feedback = None if hessian is None else _feedback(hessian, suh)
    growth = 1 if feedback is None else _FEEDBACK_GROWTH.get(bits, 1)
    gain = _best_gain(growth * _tiles(inner), bits, codebook, generator)
    suh, svh = _fit_fp16(suh / gain, svh)

    bands = len(inner) // TILE
    trellis = torch.empty(bands, inner.shape[1] // TILE, round(16 * bits), dtype=torch.int16)
    inner *= gain
    reported = 0
    for band in reversed(range(bands)):
        start, stop = band * TILE, (band + 1) * TILE
        targets = inner[start:stop]
        if feedback is not None:
            targets = targets + feedback[stop:, start:stop].T @ inner[stop:]
        batches = _tiles(targets).split(_TILES_PER_THREAD * torch.get_num_threads())
        states = torch.cat([nearest_states(batch, bits, codebook) for batch in batches])
        trellis[band] = pack_states(states, bits)
        inner[start:stop] -= _band(codebook_values(codebook)[states])  # finished bands hold their errors
        if progress is not None:
            finished = weight.numel() * (bands - band) // bands
            progress(finished - reported)
            reported = finished
    return Exl3Matrix(trellis, suh, svh, codebook, in_features, out_features)


def _check_inputs(weight: Tensor, hessian: Tensor | None) -> None:
    if weight.ndim != 2 or not weight.numel() or not weight.is_floating_point():
        raise ValueError(f"expected float weights [out, in], not {weight.dtype} {list(weight.shape)}")
    if not weight.float().isfinite().all():
        raise ValueError("the weights hold NaN or infinity")
    if hessian is None:
        return
    if hessian.shape != (weight.shape[1],) * 2:
        raise ValueError(f"the Hessian has shape {list(hessian.shape)}; expected {[weight.shape[1]] * 2}")
    if not hessian.isfinite().all():
        raise ValueError("the Hessian holds NaN or infinity")


def _rotate(matrix: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Padded (inner, suh, svh) with matrix [in, out] = diag(suh) H inner H diag(svh), at unit RMS."""
    k, n = matrix.shape
    matrix = pad(matrix, (0, padded(n) - n, 0, padded(k) - k))
    matrix, svh = _rotate_columns(matrix, generator)
    matrix, suh = _rotate_columns(matrix.T, generator)
    typical = svh.abs().sum() / svh.count_nonzero() if svh.any() else 1
    return matrix.T.contiguous(), suh * typical, svh / typical


def _rotate_columns(matrix: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    rms = torch.linalg.vector_norm(matrix, dim=0, dtype=torch.float64) / math.sqrt(len(matrix))
    # The transform spreads a block's energy over its empty columns too, so the others start larger.
    filled = (rms > 0).view(-1, BLOCK).float().mean(1).repeat_interleave(BLOCK)
    signs = torch.randint(2, rms.shape, generator=generator) * 2 - 1
    scales = (signs * rms * filled.sqrt()).float()
    return hadamard(matrix / scales.where(scales != 0, 1)), scales


def _fit_fp16(suh: Tensor, svh: Tensor) -> tuple[Tensor, Tensor]:
    """svh is about 1, unless suh would then leave the part of fp16's range that has full precision."""
    peak = float(suh.abs().max())
    if peak and not 2**-8 <= peak <= 2**8:
        shift = 2.0 ** round(math.log2(peak / float(svh.abs().max())) / 2)
        suh, svh = suh / shift, svh * shift
    suh, svh = suh.half(), svh.half()
    if not (suh.isfinite().all() and svh.isfinite().all()):
        raise ValueError("the weights are too large for EXL3's fp16 scales")
    return suh, svh


def _tiles(inner: Tensor) -> Tensor:
    """[k, n] to [tiles, 256] in ring order."""
    cells = inner.unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE)).transpose(1, 2)
    return cells.reshape(-1, TILE * TILE)[:, tile_cells()]


def _band(tiles: Tensor) -> Tensor:
    """The inverse of `_tiles`, for one band of 16 inputs."""
    return tiles[:, tile_cells().argsort()].view(-1, TILE, TILE).transpose(0, 1).flatten(1)


def _best_gain(tiles: Tensor, bits: float, codebook: Codebook, generator: torch.Generator) -> float:
    """The global scale with the least error on a sample: a coarse grid, a fine one, then a parabola."""

    filled = tiles.any(1).nonzero().flatten()
    values = codebook_values(codebook).float()
    lowest, highest = values.aminmax()
    tails = tiles[tiles.abs() > 1.5]  # no gain on the grids clips anything smaller

    def errors(gains: Tensor, sample: Tensor) -> Tensor:
        scales = (gains * CODEBOOK_RMS[codebook])[:, None]
        targets = (scales * sample.flatten()).clamp(lowest, highest)
        decoded = values[nearest_states(targets.view(-1, 256), bits, codebook)].view_as(targets)
        # Clipping is rare but decides the high rates, so it is summed over every tile, not the sample.
        clipping = [
            (scaled - scaled.clamp(lowest, highest)).square().sum() for scaled in (s * tails for s in scales)
        ]
        per_tile = (decoded - targets).square().sum(1) / len(sample) + torch.stack(clipping) / len(filled)
        return per_tile / scales.flatten().square()

    if not len(filled):
        return 1.0
    count = min(max(len(filled) // 64, 16), 128)
    sample = tiles[filled[torch.randperm(len(filled), generator=generator)[:count]]]
    coarse = torch.linspace(0.3, 1.5, 7)
    step = 0.075
    fine = coarse[errors(coarse, sample[: count // 4]).argmin()] + step * torch.arange(-2, 3)
    fine_errors = errors(fine, sample)
    best = int(fine_errors.argmin())
    gain = float(fine[best])
    if 0 < best < len(fine) - 1:
        below, at, above = fine_errors[best - 1 : best + 2].tolist()
        gain += step * (below - above) / (2 * (below - 2 * at + above))
    return gain * CODEBOOK_RMS[codebook]


def _feedback(hessian: Tensor, suh: Tensor) -> Tensor | None:
    """L of the rotated Hessian's L D L^T, with unit 16 x 16 blocks on its diagonal. None if it is zero."""
    hessian = hessian.to("cpu", torch.float64, copy=True)
    if not hessian.any() or not suh.any():
        return None
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean())
    hessian = pad(hessian, (0, len(suh) - len(hessian)) * 2)
    rotated = hadamard(hadamard(hessian * suh).T * suh)
    rotated.diagonal().add_(0.01 * rotated.diagonal().mean())  # empty inputs leave it singular
    lower, failed = torch.linalg.cholesky_ex(rotated)
    if failed:
        raise ValueError("the Hessian is not positive semi-definite")
    for start in range(0, len(lower), TILE):
        columns = lower[start:, start : start + TILE]
        columns.copy_(torch.linalg.solve_triangular(columns[:TILE], columns, upper=False, left=False))
    return lower.float()

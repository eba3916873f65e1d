"""Floats to EXL3: scale and rotate until the weights look Gaussian, then search each tile's trellis."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.native.viterbi import nearest_states
from ..formats import DenseMatrix, Exl3Matrix, Matrix
from ..formats.trellis import (
    BLOCK,
    CODEBOOK_RMS,
    TILE,
    Codebook,
    check_rate,
    codebook_values,
    hadamard,
    pack_states,
    padded,
    tile_cells,
)
from .hessians import PIECE, damped_metric, feedback_matrix, float_pieces, refit_scales

# Targets [tiles, 256] in ring order, bits and codebook, to each tile's int32 states. All on the CPU.
Search = Callable[[Tensor, float, Codebook], Tensor]

_FEEDBACK_GROWTH = {1: 1.08, 1.5: 1.04, 2: 1.018}  # by rate: how error feedback inflates the targets


@torch.no_grad()
def quantize_matrix(
    weight: Tensor | Matrix,
    bits: float,
    *,
    codebook: Codebook = "mul1",
    seed: int = 0,
    hessian: Tensor | None = None,
    search: Search = nearest_states,
    progress: Callable[[int], None] | None = None,
) -> Exl3Matrix:
    """Quantises a tensor [out, in] or a stored matrix, a piece of its outputs at a time.

    `hessian` [in, in] is the mean of x^T x over typical inputs. With it, each band of inputs makes up for
    the errors of those before it (LDLQ), which lowers the error in the outputs rather than the weights.
    `progress` is called with the number of weights just finished; the calls add up to out * in.
    """
    check_rate(bits, codebook)
    source = _checked_source(weight, hessian)
    generator = torch.Generator().manual_seed(seed)
    suh, svh = _line_scales(source, generator)
    metric = None if hessian is None else damped_metric(hessian, suh)
    feedback = None if metric is None else feedback_matrix(metric)

    def rotated(start: int) -> Tensor:
        piece = source.slice_outputs(start, start + PIECE).dequantize()
        return _rotate(piece, suh, svh[start : start + PIECE])

    starts = range(0, len(svh), PIECE)
    fullest = max(starts, key=lambda start: int(svh[start : start + PIECE].count_nonzero()))
    growth = 1 if feedback is None else _FEEDBACK_GROWTH.get(bits, 1)
    gain = _best_gain(growth * _tiles(rotated(fullest)), bits, codebook, search, generator)
    stored_suh, stored_svh = _fit_fp16(suh / gain, svh)

    trellis = torch.empty(len(suh) // TILE, len(svh) // TILE, round(16 * bits), dtype=torch.int16)
    searched = reported = 0
    for start in starts:
        for band, states in _search_bands(rotated(start).mul_(gain), feedback, bits, codebook, search):
            trellis[band, start // TILE : (start + PIECE) // TILE] = pack_states(states, bits)
            searched += states.numel()
            if progress is not None:
                finished = searched * source.in_features * source.out_features // (len(suh) * len(svh))
                progress(finished - reported)
                reported = finished
    del feedback
    copy = Exl3Matrix(trellis, stored_suh, stored_svh, codebook, source.in_features, source.out_features)
    return copy if metric is None else refit_scales(source, copy, metric)


def _checked_source(weight: Tensor | Matrix, hessian: Tensor | None) -> Matrix:
    if isinstance(weight, Tensor):
        if weight.ndim != 2 or not weight.numel() or not weight.is_floating_point():
            raise ValueError(f"expected float weights [out, in], not {weight.dtype} {list(weight.shape)}")
        weight = DenseMatrix(weight.cpu())
    if hessian is not None:
        if hessian.shape != (weight.in_features,) * 2:
            expected = [weight.in_features] * 2
            raise ValueError(f"the Hessian has shape {list(hessian.shape)}; expected {expected}")
        if not all(extreme.isfinite() for extreme in hessian.aminmax()):
            raise ValueError("the Hessian holds NaN or infinity")
    return weight


def _line_scales(source: Matrix, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Padded (suh, svh): random signs, and sizes that bring the rotated matrix to unit RMS."""
    k, n = padded(source.in_features), padded(source.out_features)
    output_scales, input_energy = [], torch.zeros(k, dtype=torch.float64)
    for piece in map(_padded, float_pieces(source)):
        if not piece.isfinite().all():
            raise ValueError("the weights hold NaN or infinity")
        scales = _signed(torch.linalg.vector_norm(piece, dim=1, dtype=torch.float64) / k**0.5, generator)
        output_scales.append(scales)
        # The transform along the outputs keeps each input's energy, so it can be left out here.
        input_energy += (piece / _nonzero(scales)[:, None]).square_().sum(0)
    svh, suh = torch.cat(output_scales), _signed((input_energy / n).sqrt(), generator)
    typical = svh.abs().sum() / svh.count_nonzero() if svh.any() else 1
    return suh * typical, svh / typical


def _signed(rms: Tensor, generator: torch.Generator) -> Tensor:
    # The transform spreads a block's energy over its empty lines too, so the others start larger.
    filled = (rms > 0).view(-1, BLOCK).float().mean(1).repeat_interleave(BLOCK)
    signs = torch.randint(2, rms.shape, generator=generator) * 2 - 1
    return (signs * rms * filled.sqrt()).float()


def _nonzero(scales: Tensor) -> Tensor:
    return scales.where(scales != 0, 1)


def _padded(piece: Tensor) -> Tensor:
    n, k = piece.shape
    return pad(piece, (0, padded(k) - k, 0, padded(n) - n))


def _rotate(piece: Tensor, suh: Tensor, svh: Tensor) -> Tensor:
    """[out, in] to the padded inner matrix [k, n], such that piece^T = diag(suh) H inner H diag(svh)."""
    scaled = (_padded(piece) / _nonzero(svh)[:, None]).div_(_nonzero(suh))
    return hadamard(hadamard(scaled).T.contiguous())


def _search_bands(
    inner: Tensor, feedback: Tensor | None, bits: float, codebook: Codebook, search: Search
) -> Iterator[tuple[int, Tensor]]:
    """Each band of 16 inputs with its states, last first. `inner` is overwritten with the errors."""
    for band in reversed(range(len(inner) // TILE)):
        start, stop = band * TILE, (band + 1) * TILE
        targets = inner[start:stop]
        if feedback is not None:
            targets = targets + feedback[stop:, start:stop].T @ inner[stop:]
        states = search(_tiles(targets), bits, codebook)
        inner[start:stop] -= _band(codebook_values(codebook)[states])
        yield band, states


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


def _best_gain(
    tiles: Tensor, bits: float, codebook: Codebook, search: Search, generator: torch.Generator
) -> float:
    """The global scale with the least error on a sample: a coarse grid, a fine one, then a parabola."""

    filled = tiles.any(1).nonzero().flatten()
    values = codebook_values(codebook).float()
    lowest, highest = values.aminmax()
    tails = tiles[tiles.abs() > 1.5]  # no gain on the grids clips anything smaller

    def errors(gains: Tensor, sample: Tensor) -> Tensor:
        scales = (gains * CODEBOOK_RMS[codebook])[:, None]
        targets = (scales * sample.flatten()).clamp(lowest, highest)
        decoded = values[search(targets.view(-1, 256), bits, codebook)].view_as(targets)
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

"""What calibration adds to the quantiser. A Hessian is the mean of x^T x over a linear's typical inputs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import Exl3Matrix, Matrix
from ..formats.trellis import TILE, hadamard

PIECE = 2048  # outputs held as floats at a time
_DAMPING = 0.025  # of the mean diagonal
_REFIT_ROUNDS = 2


def float_pieces(matrix: Matrix) -> Iterator[Tensor]:
    """fp32 [at most PIECE, in]. A large head would take gigabytes in one."""
    for start in range(0, matrix.out_features, PIECE):
        yield matrix.slice_outputs(start, start + PIECE).dequantize()


def relative_error(source: Matrix, copy: Matrix, hessian: Tensor | None = None) -> float:
    """The RMS error over the RMS: of the weights, or with a Hessian, of the outputs."""

    def energy(rows: Tensor) -> float:
        return float((rows * (rows if hessian is None else rows @ hessian)).sum(dtype=torch.float64))

    error = whole = 0.0
    for exact, decoded in zip(float_pieces(source), float_pieces(copy), strict=True):
        error, whole = error + energy(exact - decoded), whole + energy(exact)
    return (max(error, 0) / whole) ** 0.5 if whole > 0 else 0.0


def damped_metric(hessian: Tensor, suh: Tensor) -> Tensor | None:
    """The padded Hessian of x * suh, with a mean diagonal near 1. None if it says nothing.

    Damping comes after the scaling. Before it, a few huge input channels that the weights scale back down
    would set the damping, and drown every other channel.
    """
    metric = pad(hessian.to("cpu", torch.float32), (0, len(suh) - len(hessian)) * 2)
    typical = (metric.diagonal().double() * suh.double().square()).abs().mean()
    if not typical:
        return None
    scales = (suh / typical.sqrt()).float()
    metric = (metric * scales).mul_(scales[:, None])
    metric.diagonal().add_(_DAMPING)
    return metric


def feedback_matrix(metric: Tensor) -> Tensor:
    """L of the rotated metric's L D L^T, with unit 16 x 16 blocks on its diagonal."""
    lower, failed = torch.linalg.cholesky_ex(hadamard(hadamard(metric).T.contiguous()))
    if failed:
        raise ValueError("the Hessian is not positive semi-definite")
    for start in range(0, len(lower), TILE):
        columns = lower[start:, start : start + TILE]
        columns.copy_(torch.linalg.solve_triangular(columns[:TILE], columns, upper=False, left=False))
    return lower


def refit_scales(source: Matrix, copy: Exl3Matrix, metric: Tensor) -> Exl3Matrix:
    """Keeps the trellis, and fits svh and suh in turn by least squares. `metric` goes with `copy.suh`."""
    k = copy.in_features
    metric, units = metric[:k, :k], copy.suh[:k].float().where(copy.suh[:k] != 0, 1)
    for _ in range(_REFIT_ROUNDS):
        gram, pull, output_steps = torch.zeros(k, k), torch.zeros(k), []
        for exact, decoded in zip(float_pieces(source), float_pieces(copy), strict=True):
            error, decoded = (exact - decoded) / units, decoded / units
            weighted, weighted_error = decoded @ metric, error @ metric
            step = ((weighted * error).sum(1) / (weighted * decoded).sum(1)).nan_to_num(0, 0, 0)[:, None]
            output_steps.append(step[:, 0])
            decoded *= 1 + step
            gram.addmm_(decoded.T, decoded)
            pull += ((weighted_error - step * weighted) * decoded).sum(0)
        diagonal = gram.mul_(metric).diagonal()
        diagonal.copy_(diagonal.where(diagonal > 0, 1))  # an empty input has no scale to fit
        lower, failed = torch.linalg.cholesky_ex(gram)
        input_step = torch.zeros(k) if failed else torch.cholesky_solve(pull[:, None], lower)[:, 0]
        del gram, diagonal, lower
        copy = replace(copy, suh=_grown(copy.suh, input_step), svh=_grown(copy.svh, torch.cat(output_steps)))
    return copy


def _grown(scales: Tensor, steps: Tensor) -> Tensor:
    grown = (scales * (1 + pad(steps, (0, len(scales) - len(steps))))).half()
    return grown.where(grown.isfinite(), scales)

"""Stored matrices as floats, for references and tools. No fast path goes through here."""

import torch
from torch import Tensor

from ._format import decode_inner, hadamard
from ._matrices import FP4_GROUP, DenseMatrix, Exl3Matrix, Fp4Matrix, Fp8Matrix, Matrix

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign


def dequantize(matrix: Matrix) -> Tensor:
    """fp32 [out, in], as `nn.Linear` holds it. An EXL3 bias is not part of it."""
    match matrix:
        case Exl3Matrix():
            inner = decode_inner(matrix.trellis, matrix.codebook).float()
            weight = hadamard((hadamard(inner) * matrix.svh).T) * matrix.suh
            return weight[: matrix.out_features, : matrix.in_features].contiguous()
        case Fp8Matrix():
            scales = _lookup(matrix.scale, torch.float8_e8m0fnu)
            scales = scales.repeat_interleave(matrix.block, 1).repeat_interleave(matrix.block, 0)
            weight = _lookup(matrix.weight, torch.float8_e4m3fn)
            return weight.mul_(scales[: matrix.out_features, : matrix.in_features])
        case Fp4Matrix():
            values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=matrix.weight.device)
            pairs = torch.cartesian_prod(values, values).flip(1)
            weight = pairs.index_select(0, matrix.weight.flatten().int()).view(matrix.out_features, -1)
            scales = _lookup(matrix.scale, torch.float8_e8m0fnu).repeat_interleave(FP4_GROUP, 1)
            return weight.mul_(scales[:, : matrix.in_features])
        case DenseMatrix():
            return matrix.weight.float()


def _lookup(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Decodes bytes through a table, which needs no 8-bit float support on the device."""
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float().to(codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)

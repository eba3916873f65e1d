"""Between a checkpoint's named tensors and matrices."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ._format import BLOCK, MULTIPLIERS, TILE, check_rate, padded
from ._matrices import FP4_GROUP, Codebook, DenseMatrix, Exl3Matrix, Fp4Matrix, Fp8Matrix, Matrix

_DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FP8_BLOCKS = (32, 128)
_MARKED_CODEBOOKS: tuple[Codebook, ...] = ("mcg", "mul1")


def read_matrix(
    tensors: Mapping[str, Tensor], name: str, in_features: int | None = None, out_features: int | None = None
) -> Matrix:
    """The linear called `name`, in whichever format its suffixes show.

    Each tensor is fetched once. Meta tensors get every check but those on values. Sizes left out
    are taken as stored, which for EXL3 includes the padding.
    """
    if f"{name}.trellis" in tensors:
        if f"{name}.weight" in tensors:
            raise ValueError(f"{name}.trellis and {name}.weight are both present; a linear has one format")
        return _read_exl3(tensors, name, in_features, out_features)
    key = f"{name}.weight"
    if key not in tensors:
        raise ValueError(f"{key} is missing, and there is no {name}.trellis")
    weight = tensors[key]
    if weight.dtype == torch.int8:
        return _read_fp4(tensors, name, weight, in_features, out_features)
    _check(key, weight, (*_DENSE_DTYPES, torch.float8_e4m3fn, torch.int8), (out_features, in_features))
    if weight.dtype == torch.float8_e4m3fn:
        return _read_fp8(tensors, name, weight.view(torch.uint8))
    if f"{name}.scale" in tensors:
        raise ValueError(f"{key} is {weight.dtype}, but {name}.scale goes with FP8 or FP4 weights")
    return DenseMatrix(weight)


def matrix_tensors(matrix: Matrix, name: str) -> dict[str, Tensor]:
    """What a checkpoint stores for `matrix`: the inverse of `read_matrix`."""
    match matrix:
        case Exl3Matrix():
            parts = {"trellis": matrix.trellis, "suh": matrix.suh, "svh": matrix.svh}
            if matrix.codebook in _MARKED_CODEBOOKS:
                parts[matrix.codebook] = torch.tensor(_marker(matrix.codebook), dtype=torch.int32)
            if matrix.bias is not None:
                parts["bias"] = matrix.bias
        case Fp8Matrix():
            parts = {
                "weight": matrix.weight.view(torch.float8_e4m3fn),
                "scale": matrix.scale.view(torch.float8_e8m0fnu),
            }
        case Fp4Matrix():
            parts = {
                "weight": matrix.weight.view(torch.int8),
                "scale": matrix.scale.view(torch.float8_e8m0fnu),
            }
        case DenseMatrix():
            parts = {"weight": matrix.weight}
    return {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in parts.items()}


def split_outputs(matrix: Matrix, parts: int) -> list[Matrix]:
    """Cuts the outputs into equal runs, each a matrix with contiguous tensors."""
    if parts < 1 or matrix.out_features % parts:
        raise ValueError(f"{matrix.out_features} outputs can't be cut into {parts} equal parts")
    if parts == 1:
        return [matrix]
    width = matrix.out_features // parts
    pieces = (slice_outputs(matrix, part * width, (part + 1) * width) for part in range(parts))
    return [piece.map_tensors(Tensor.contiguous) for piece in pieces]


def slice_outputs(matrix: Matrix, start: int, stop: int) -> Matrix:
    """A view of outputs start..stop-1. `stop` may lie past the end."""
    stop = min(stop, matrix.out_features)
    if isinstance(matrix, DenseMatrix | Fp4Matrix):
        return matrix.map_tensors(lambda tensor: tensor[start:stop])
    unit = matrix.block if isinstance(matrix, Fp8Matrix) else BLOCK
    if start % unit:
        raise ValueError(f"this matrix can be cut only at multiples of {unit} outputs, not at {start}")
    if isinstance(matrix, Fp8Matrix):
        return Fp8Matrix(matrix.weight[start:stop], matrix.scale[start // unit : -(-stop // unit)], unit)
    end = padded(stop)
    trellis = matrix.trellis[:, start // TILE : end // TILE]
    bias = None if matrix.bias is None else matrix.bias[start:end]
    return Exl3Matrix(
        trellis, matrix.suh, matrix.svh[start:end], matrix.codebook, matrix.in_features, stop - start, bias
    )


def _read_exl3(
    tensors: Mapping[str, Tensor], name: str, in_features: int | None, out_features: int | None
) -> Exl3Matrix:
    key = f"{name}.trellis"
    tiles = [None if size is None else padded(size) // TILE for size in (in_features, out_features)]
    trellis = _fetch(tensors, key, (torch.int16,), (*tiles, None))
    k, n = trellis.shape[0] * TILE, trellis.shape[1] * TILE
    if k % BLOCK or n % BLOCK:
        raise ValueError(f"{key} codes a {k} x {n} matrix, but both sizes must be multiples of {BLOCK}")
    codebook = _read_codebook(tensors, name)
    try:
        check_rate(trellis.shape[2] / 16, codebook)
    except ValueError as error:
        raise ValueError(f"{key} has shape {list(trellis.shape)}: {error}") from None
    suh, svh = _read_scales(tensors, f"{name}.su", k), _read_scales(tensors, f"{name}.sv", n)
    bias = None
    if f"{name}.bias" in tensors:
        bias = _fetch(tensors, f"{name}.bias", (torch.float16, torch.float32), (n,)).half()
        _check_finite(f"{name}.bias", bias)
    return Exl3Matrix(trellis, suh, svh, codebook, in_features or k, out_features or n, bias)


def _read_codebook(tensors: Mapping[str, Tensor], name: str) -> Codebook:
    marked = [codebook for codebook in _MARKED_CODEBOOKS if f"{name}.{codebook}" in tensors]
    if not marked:
        return "3inst"
    if len(marked) > 1:
        raise ValueError(f"{name}.mcg and {name}.mul1 are both present; a linear has one codebook")
    [codebook] = marked
    key = f"{name}.{codebook}"
    marker = tensors[key]
    _check(key, marker, (torch.int32,), (1,) if marker.ndim == 1 else ())
    if not marker.is_meta and marker.item() != _marker(codebook):
        raise ValueError(f"{key} is {marker.item()}, an unknown codebook; expected {_marker(codebook)}")
    return codebook


def _marker(codebook: Codebook) -> int:
    return MULTIPLIERS[codebook] - (1 << 32)


def _read_scales(tensors: Mapping[str, Tensor], legacy_key: str, size: int) -> Tensor:
    """`suh` or `svh`, which supersede the packed signs `su` and `sv`."""
    key = f"{legacy_key}h"
    if legacy_key in tensors:
        words = _fetch(tensors, legacy_key, (torch.int16,), (size // 16,))
        if key not in tensors:
            negative = (words.int()[:, None] >> torch.arange(16, device=words.device)) & 1
            return (1 - 2 * negative).flatten().half()
    scales = _fetch(tensors, key, (torch.float16,), (size,))
    _check_finite(key, scales)
    return scales


def _read_fp8(tensors: Mapping[str, Tensor], name: str, weight: Tensor) -> Fp8Matrix:
    key = f"{name}.scale"
    scale = _read_exponents(tensors, key, (None, None))
    shapes = [[-(-size // block) for size in weight.shape] for block in _FP8_BLOCKS]
    if list(scale.shape) not in shapes:
        raise ValueError(f"{key} has shape {list(scale.shape)}; expected {shapes[0]} or {shapes[1]}")
    # 0x7F and 0xFF are e4m3's only NaNs. Refusing them here spares every kernel a special case.
    if not weight.is_meta and (weight.max() == 0xFF or weight.view(torch.int8).max() == 0x7F):
        raise ValueError(f"{name}.weight holds NaN")
    return Fp8Matrix(weight, scale, _FP8_BLOCKS[shapes.index(list(scale.shape))])


def _read_fp4(
    tensors: Mapping[str, Tensor],
    name: str,
    weight: Tensor,
    in_features: int | None,
    out_features: int | None,
) -> Fp4Matrix:
    key = f"{name}.weight"
    if in_features and in_features % 2:
        raise ValueError(f"{key} is FP4, which takes an even number of inputs, not {in_features}")
    _check(key, weight, (torch.int8,), (out_features, in_features and in_features // 2))
    scale = _read_exponents(tensors, f"{name}.scale", (len(weight), -(-2 * weight.shape[1] // FP4_GROUP)))
    return Fp4Matrix(weight.view(torch.uint8), scale)


def _read_exponents(tensors: Mapping[str, Tensor], key: str, shape: tuple[int | None, ...]) -> Tensor:
    """E8M0 scales, as bytes."""
    scale = _fetch(tensors, key, (torch.float8_e8m0fnu, torch.uint8), shape).view(torch.uint8)
    if not scale.is_meta and scale.max() == 0xFF:
        raise ValueError(f"{key} holds NaN")
    return scale


def _fetch(
    tensors: Mapping[str, Tensor], key: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]
) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    tensor = tensors[key]
    _check(key, tensor, dtypes, shape)
    return tensor


def _check(key: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...]) -> None:
    """None in `shape` stands for any positive size."""
    if tensor.dtype not in dtypes:
        raise ValueError(f"{key} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    fits = tensor.ndim == len(shape) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{key} has shape {list(tensor.shape)}; expected [{expected}]")


def _check_finite(key: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{key} holds NaN or infinity")

"""An EXL3 linear's tensors. `trellis` says what their bits mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ._base import Format, Shape, check_cut, check_finite, check_tensor, fetch
from .trellis import BLOCK, MULTIPLIERS, TILE, Codebook, check_rate, decode_inner, hadamard, padded

_MARKED_CODEBOOKS: tuple[Codebook, ...] = ("mcg", "mul1")


@dataclass(frozen=True)
class Exl3Matrix(Format):
    """The stored sizes k and n are the true ones, padded to multiples of 128."""

    trellis: Tensor  # int16 [k/16, n/16, 16 * bits]
    suh: Tensor  # fp16 [k]
    svh: Tensor  # fp16 [n]
    codebook: Codebook
    in_features: int
    out_features: int
    bias: Tensor | None = None  # fp16 [n]

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if (key := f"{name}.trellis") not in tensors:
            return None
        if weight is not None:
            raise ValueError(f"{key} and {name}.weight are both present; a linear has one format")
        out_features, in_features = shape
        tiles = [None if size is None else padded(size) // TILE for size in (in_features, out_features)]
        trellis = fetch(tensors, key, (torch.int16,), (*tiles, None))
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
            bias = fetch(tensors, f"{name}.bias", (torch.float16, torch.float32), (n,)).half()
            check_finite(f"{name}.bias", bias)
        return cls(trellis, suh, svh, codebook, in_features or k, out_features or n, bias)

    @property
    def bits(self) -> float:
        return self.trellis.shape[2] / 16

    @property
    def label(self) -> str:
        return f"EXL3 K{self.bits:g}"

    def stored(self) -> dict[str, Tensor]:
        parts = self._tensors()
        if self.codebook in _MARKED_CODEBOOKS:
            parts[self.codebook] = torch.tensor(_marker(self.codebook), dtype=torch.int32)
        return parts

    def dequantize(self) -> Tensor:
        inner = decode_inner(self.trellis, self.codebook).float()
        weight = hadamard((hadamard(inner) * self.svh).T) * self.suh
        return weight[: self.out_features, : self.in_features].contiguous()

    def slice_outputs(self, start: int, stop: int) -> Self:
        check_cut(start, BLOCK)
        end = padded(stop := min(stop, self.out_features))
        trellis, svh = self.trellis[:, start // TILE : end // TILE], self.svh[start:end]
        bias = None if self.bias is None else self.bias[start:end]
        return replace(self, trellis=trellis, svh=svh, out_features=stop - start, bias=bias)


def _read_codebook(tensors: Mapping[str, Tensor], name: str) -> Codebook:
    marked = [codebook for codebook in _MARKED_CODEBOOKS if f"{name}.{codebook}" in tensors]
    if not marked:
        return "3inst"
    if len(marked) > 1:
        raise ValueError(f"{name}.mcg and {name}.mul1 are both present; a linear has one codebook")
    [codebook] = marked
    key = f"{name}.{codebook}"
    marker = tensors[key]
    check_tensor(key, marker, (torch.int32,), (1,) if marker.ndim == 1 else ())
    if not marker.is_meta and marker.item() != _marker(codebook):
        raise ValueError(f"{key} is {marker.item()}, an unknown codebook; expected {_marker(codebook)}")
    return codebook


def _marker(codebook: Codebook) -> int:
    return MULTIPLIERS[codebook] - (1 << 32)


def _read_scales(tensors: Mapping[str, Tensor], legacy_key: str, size: int) -> Tensor:
    """`suh` or `svh`, which supersede the packed signs `su` and `sv`."""
    key = f"{legacy_key}h"
    if legacy_key in tensors:
        words = fetch(tensors, legacy_key, (torch.int16,), (size // 16,))
        if key not in tensors:
            negative = (words.int()[:, None] >> torch.arange(16, device=words.device)) & 1
            return (1 - 2 * negative).flatten().half()
    scales = fetch(tensors, key, (torch.float16,), (size,))
    check_finite(key, scales)
    return scales

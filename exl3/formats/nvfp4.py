"""NVFP4: FP4 with an FP8 scale for each run of 16 inputs, and a float one for the tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ._base import Shape, decode_bytes, e4m3_bytes, read_scales
from .fp4 import E2m1Codes, check_e2m1

NVFP4_GROUP = 16
# By whether the global scale divides, as compressed-tensors' does and ModelOpt's doesn't.
_NAMES = {True: ("weight_packed", "weight_global_scale"), False: ("weight", "weight_scale_2")}


@dataclass(frozen=True)
class NvFp4Matrix(E2m1Codes):
    """W[r, c] = e2m1(code) * e4m3(scale[r, c // 16]) * factor"""

    scale: Tensor  # uint8 [out, ceil(in / 16)]
    global_scale: Tensor  # one float
    divides: bool
    label = "NVFP4"

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if weight is None or weight.dtype != torch.uint8:
            return None
        divides, scale_key = f"{name}.weight_packed" in tensors, f"{name}.weight_scale"
        key, global_key = (f"{name}.{suffix}" for suffix in _NAMES[divides])
        check_e2m1(key, weight, shape)
        groups = (len(weight), -(-2 * weight.shape[1] // NVFP4_GROUP))
        scale = read_scales(tensors, scale_key, groups, (torch.float8_e4m3fn,))
        global_scale = read_scales(tensors, global_key)
        if global_scale.numel() != 1 or global_scale.ndim > 1:
            raise ValueError(f"{global_key} has shape {list(global_scale.shape)}; expected one number")
        if divides and not global_scale.is_meta and not global_scale.float().reciprocal().isfinite():
            raise ValueError(f"{global_key} is {float(global_scale)}, by which nothing can be divided")
        return cls(weight, e4m3_bytes(scale_key, scale), global_scale, divides)

    @property
    def factor(self) -> float:
        value = 1.0 if self.global_scale.is_meta else float(self.global_scale)
        return 1 / value if self.divides else value

    def stored(self) -> dict[str, Tensor]:
        codes, global_name = _NAMES[self.divides]
        scale = self.scale.view(torch.float8_e4m3fn)
        return {codes: self.weight, "weight_scale": scale, global_name: self.global_scale}

    def dequantize(self) -> Tensor:
        weight = self._scaled_values(decode_bytes(self.scale, torch.float8_e4m3fn), NVFP4_GROUP)
        return weight.div_(self.global_scale) if self.divides else weight.mul_(self.global_scale)

    def slice_outputs(self, start: int, stop: int) -> Self:
        return replace(self, weight=self.weight[start:stop], scale=self.scale[start:stop])

    def take_outputs(self, ids: Tensor) -> Self:
        return replace(self, weight=self.weight[ids], scale=self.scale[ids])

"""DeepSeek's FP8, with a power of two for each square block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ._base import OutByIn, Shape, check_cut, check_tensor, decode_bytes, e4m3_bytes, read_exponents

_BLOCKS = (32, 128)


@dataclass(frozen=True)
class Fp8Matrix(OutByIn):
    """W[r, c] = e4m3(weight[r, c]) * 2 ** (scale[r // block, c // block] - 127)"""

    weight: Tensor  # uint8 [out, in]
    scale: Tensor  # uint8 [ceil(out / block), ceil(in / block)]
    block: int
    label = "FP8"

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if weight is None or weight.dtype != torch.float8_e4m3fn:
            return None
        check_tensor(f"{name}.weight", weight, (weight.dtype,), shape)
        if f"{name}.scale" not in tensors:
            raise ValueError(f"{name}.weight is FP8, but {name}.scale or {name}.weight_scale is missing")
        scale = read_exponents(tensors, f"{name}.scale", (None, None))
        shapes = [[-(-size // block) for size in weight.shape] for block in _BLOCKS]
        if list(scale.shape) not in shapes:
            raise ValueError(
                f"{name}.scale has shape {list(scale.shape)}; expected {shapes[0]} or {shapes[1]}"
            )
        return cls(e4m3_bytes(f"{name}.weight", weight), scale, _BLOCKS[shapes.index(list(scale.shape))])

    def stored(self) -> dict[str, Tensor]:
        return {
            "weight": self.weight.view(torch.float8_e4m3fn),
            "scale": self.scale.view(torch.float8_e8m0fnu),
        }

    def dequantize(self) -> Tensor:
        scales = decode_bytes(self.scale, torch.float8_e8m0fnu)
        scales = scales.repeat_interleave(self.block, 1).repeat_interleave(self.block, 0)
        weight = decode_bytes(self.weight, torch.float8_e4m3fn)
        return weight.mul_(scales[: self.out_features, : self.in_features])

    def slice_outputs(self, start: int, stop: int) -> Self:
        check_cut(start, block := self.block)
        return type(self)(self.weight[start:stop], self.scale[start // block : -(-stop // block)], block)

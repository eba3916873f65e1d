"""DeepSeek's FP4, with a power of two for each run of 32 inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ._base import OutByIn, Shape, check_tensor, decode_bytes, read_exponents

FP4_GROUP = 32  # inputs that share a scale
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign


@dataclass(frozen=True)
class E2m1Codes(OutByIn):
    weight: Tensor  # uint8 [out, in / 2]. Input 2j's code is byte j's low nibble

    @property
    def in_features(self) -> int:
        return 2 * self.weight.shape[1]

    def _scaled_values(self, scales: Tensor, group: int) -> Tensor:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=self.weight.device)
        pairs = torch.cartesian_prod(values, values).flip(1)
        weight = pairs.index_select(0, self.weight.flatten().int()).view(self.out_features, -1)
        return weight.mul_(scales.repeat_interleave(group, 1)[:, : self.in_features])


@dataclass(frozen=True)
class Fp4Matrix(E2m1Codes):
    """W[r, c] = e2m1(code) * 2 ** (scale[r, c // 32] - 127)"""

    scale: Tensor  # uint8 [out, ceil(in / 32)]
    label = "FP4"

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if weight is None or weight.dtype != torch.int8:
            return None
        if f"{name}.weight_scale" in tensors:
            raise ValueError(
                f"{name}.weight is int8 with a {name}.weight_scale, as in W8A8, which is not supported"
            )
        check_e2m1(f"{name}.weight", weight, shape)
        scale = read_exponents(tensors, f"{name}.scale", (len(weight), -(-2 * weight.shape[1] // FP4_GROUP)))
        return cls(weight.view(torch.uint8), scale)

    def stored(self) -> dict[str, Tensor]:
        return {"weight": self.weight.view(torch.int8), "scale": self.scale.view(torch.float8_e8m0fnu)}

    def dequantize(self) -> Tensor:
        return self._scaled_values(decode_bytes(self.scale, torch.float8_e8m0fnu), FP4_GROUP)


def check_e2m1(key: str, codes: Tensor, shape: Shape) -> None:
    outputs, inputs = shape
    if inputs and inputs % 2:
        raise ValueError(f"{key} is FP4, which takes an even number of inputs, not {inputs}")
    check_tensor(key, codes, (codes.dtype,), (outputs, inputs and inputs // 2))

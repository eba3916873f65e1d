"""Weight matrices as checkpoints store them."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Codebook = Literal["3inst", "mcg", "mul1"]


@dataclass(frozen=True)
class Exl3Matrix:
    """The stored sizes k and n are the true ones, padded to multiples of 128."""

    trellis: Tensor  # int16 [k/16, n/16, 16 * bits]
    suh: Tensor  # fp16 [k]
    svh: Tensor  # fp16 [n]
    codebook: Codebook
    in_features: int
    out_features: int
    bias: Tensor | None = None  # fp16 [n]

    @property
    def bits(self) -> float:
        return self.trellis.shape[2] / 16


@dataclass(frozen=True)
class Fp8Matrix:
    """W[r, c] = e4m3(weight[r, c]) * 2 ** (scale[r // block, c // block] - 127)"""

    weight: Tensor  # uint8 [out, in]
    scale: Tensor  # uint8 [ceil(out / block), ceil(in / block)]
    block: int

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor  # bf16, fp16 or fp32 [out, in]

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]


Matrix = Exl3Matrix | Fp8Matrix | DenseMatrix

"""Weight matrices as checkpoints store them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from torch import Tensor

Codebook = Literal["3inst", "mcg", "mul1"]

FP4_GROUP = 32  # inputs that share a scale


@dataclass(frozen=True)
class _Stored:
    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same matrix with `function` applied to each tensor, to move it for instance."""
        return replace(self, **{field: function(tensor) for field, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Exl3Matrix(_Stored):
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
class _OutByIn(_Stored):
    weight: Tensor

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True)
class Fp8Matrix(_OutByIn):
    """W[r, c] = e4m3(weight[r, c]) * 2 ** (scale[r // block, c // block] - 127)"""

    weight: Tensor  # uint8 [out, in]
    scale: Tensor  # uint8 [ceil(out / block), ceil(in / block)]
    block: int


@dataclass(frozen=True)
class Fp4Matrix(_OutByIn):
    """W[r, c] = e2m1(code) * 2 ** (scale[r, c // 32] - 127). Input 2j's code is byte j's low nibble."""

    weight: Tensor  # uint8 [out, in / 2]
    scale: Tensor  # uint8 [out, ceil(in / 32)]

    @property
    def in_features(self) -> int:
        return 2 * self.weight.shape[1]


@dataclass(frozen=True)
class DenseMatrix(_OutByIn):
    weight: Tensor  # bf16, fp16 or fp32 [out, in]


Matrix = Exl3Matrix | Fp8Matrix | Fp4Matrix | DenseMatrix

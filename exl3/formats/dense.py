"""Plain floats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ._base import FLOATS, OutByIn, Shape, check_tensor


@dataclass(frozen=True)
class DenseMatrix(OutByIn):
    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if weight is None:
            return None
        check_tensor(key := f"{name}.weight", weight, FLOATS, shape)
        for scale in (f"{name}.scale", f"{name}.weight_scale", f"{name}.weight_scale_inv"):
            if scale in tensors:
                raise ValueError(f"{key} is {weight.dtype}, but {scale} goes with quantised weights")
        return cls(weight)

    @property
    def label(self) -> str:
        return str(self.weight.dtype).removeprefix("torch.")

    def stored(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def dequantize(self) -> Tensor:
        return self.weight.float()

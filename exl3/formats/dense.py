"""Plain floats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ._base import OutByIn, Shape, check_tensor


@dataclass(frozen=True)
class DenseMatrix(OutByIn):
    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        if weight is None:
            return None
        check_tensor(f"{name}.weight", weight, (torch.bfloat16, torch.float16, torch.float32), shape)
        if f"{name}.scale" in tensors:
            raise ValueError(
                f"{name}.weight is {weight.dtype}, but {name}.scale goes with FP8 or FP4 weights"
            )
        return cls(weight)

    @property
    def label(self) -> str:
        return str(self.weight.dtype).removeprefix("torch.")

    def stored(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def dequantize(self) -> Tensor:
        return self.weight.float()

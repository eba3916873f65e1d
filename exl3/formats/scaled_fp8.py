"""FP8 with a float scale for the tensor, for each output, or for each block of 128 x 128."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from ._base import Shape, check_cut, check_tensor, e4m3_bytes, read_scales
from .scaled import Code, ScaledMatrix

Scaling = Literal["tensor", "channel", "block"]
FP8_SCALE_BLOCK = 128
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # for all its name, the second multiplies too


@dataclass(frozen=True)
class ScaledFp8Matrix(ScaledMatrix):
    scaling: Scaling
    scale_name: str = _SCALE_NAMES[0]

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        found = [suffix for suffix in _SCALE_NAMES if f"{name}.{suffix}" in tensors]
        if weight is None or weight.dtype != torch.float8_e4m3fn or not found:
            return None
        check_tensor(f"{name}.weight", weight, (weight.dtype,), shape)
        key = f"{name}.{found[0]}"
        scale, shapes = read_scales(tensors, key), scale_shapes(*weight.shape)
        found_shape = (1,) if scale.numel() == 1 and scale.ndim < 2 else scale.shape
        for scaling, fitting in shapes.items():
            if found_shape == fitting:
                return cls(e4m3_bytes(f"{name}.weight", weight), scale, scaling, found[0])
        expected = ", ".join(f"{list(fitting)} by {scaling}" for scaling, fitting in shapes.items())
        raise ValueError(f"{key} has shape {list(scale.shape)}; expected one of {expected}")

    @property
    def label(self) -> str:
        return f"FP8 by {self.scaling}"

    @property
    def code(self) -> Code:
        return "e4m3"

    @property
    def stated_group(self) -> int | None:
        return FP8_SCALE_BLOCK if self.scaling == "block" else None

    def scales(self) -> Tensor:
        if self.scaling == "block":
            return self.scale.repeat_interleave(FP8_SCALE_BLOCK, 0)[: self.out_features]
        return self.scale.expand(self.out_features, 1)

    def stored(self) -> dict[str, Tensor]:
        return {"weight": self.weight.view(torch.float8_e4m3fn), self.scale_name: self.scale}

    def slice_outputs(self, start: int, stop: int) -> Self:
        check_cut(start, rows := self.stated_group or 1)
        scale = self.scale if self.scaling == "tensor" else self.scale[start // rows : -(-stop // rows)]
        return replace(self, weight=self.weight[start:stop], scale=scale)

    def take_outputs(self, ids: Tensor) -> Self:
        if self.scaling == "block":
            return super().take_outputs(ids)
        scale = self.scale if self.scaling == "tensor" else self.scale[ids]
        return replace(self, weight=self.weight[ids], scale=scale)


def scale_shapes(outputs: int, inputs: int) -> dict[Scaling, tuple[int, ...]]:
    blocks = tuple(-(-size // FP8_SCALE_BLOCK) for size in (outputs, inputs))
    return {"tensor": (1,), "channel": (outputs, 1), "block": blocks}

"""compressed-tensors' packed integers: W4A16 and W8A16, symmetric or with zero points."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._base import Shape, check_cut, check_tensor, fetch, read_scales
from .scaled import LEAST_GROUP, Code, ScaledMatrix

INTEGER_BITS = (4, 8)
INTEGER_GROUPS = tuple(LEAST_GROUP << shift for shift in range(6))


@dataclass(frozen=True)
class IntegerMatrix(ScaledMatrix):
    """Codes are unsigned, and fill little-endian words. Without zero points, zero is the middle code."""

    zero_points: Tensor | None  # int32 [out * bits / 32, groups]: packed as the codes are, but down the rows
    bits: int
    inputs: int

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        key, shape_key, zero_key = (f"{name}.weight_{part}" for part in ("packed", "shape", "zero_point"))
        if weight is None or weight.dtype != torch.int32 or key not in tensors:
            return None
        check_tensor(key, weight, (torch.int32,), (shape[0], None))
        sizes = fetch(tensors, shape_key, (torch.int64, torch.int32), (2,))
        outputs, inputs = len(weight), shape[1] or (8 * weight.shape[1] if sizes.is_meta else int(sizes[1]))
        if not sizes.is_meta and sizes.tolist() != [outputs, inputs]:
            raise ValueError(f"{shape_key} holds {sizes.tolist()}; expected {[outputs, inputs]}")
        widths = [word_count(inputs, bits) for bits in INTEGER_BITS]
        if weight.shape[1] not in widths:
            raise ValueError(
                f"{key} has shape {list(weight.shape)}; expected {widths[0]} columns at 4 bits, "
                f"or {widths[1]} at 8"
            )
        bits = INTEGER_BITS[widths.index(weight.shape[1])]
        scale = read_scales(tensors, f"{name}.weight_scale", (outputs, None))
        groups, zero_points = scale.shape[1], None
        if groups > 1 and not _group_size(inputs, groups):
            raise ValueError(
                f"{name}.weight_scale has shape {list(scale.shape)}; expected a column for the whole row, or "
                f"for each {' or '.join(map(str, INTEGER_GROUPS))} of its {inputs} inputs"
            )
        if zero_key in tensors:
            zero_points = fetch(tensors, zero_key, (torch.int32,), (word_count(outputs, bits), groups))
        return cls(weight.view(torch.uint8), scale, zero_points, bits, inputs)

    @property
    def in_features(self) -> int:
        return self.inputs

    @property
    def label(self) -> str:
        return f"W{self.bits}A16"

    @property
    def code(self) -> Code:
        return "int4" if self.bits == 4 else "int8"

    @property
    def stated_group(self) -> int | None:
        return _group_size(self.inputs, self.scale.shape[1])

    def scales(self) -> Tensor:
        return self.scale

    def zeros(self) -> Tensor | int:
        if self.zero_points is None:
            return 1 << self.bits - 1
        zeros = self.zero_points[:, None] >> self._shifts() & (1 << self.bits) - 1
        return zeros.flatten(0, 1)[: self.out_features]

    def stored(self) -> dict[str, Tensor]:
        sizes = torch.tensor([self.out_features, self.inputs], device=self.weight.device)
        parts = {"weight_packed": self.weight.view(torch.int32), "weight_scale": self.scale}
        zero_points = {} if self.zero_points is None else {"weight_zero_point": self.zero_points}
        return parts | zero_points | {"weight_shape": sizes}

    def slice_outputs(self, start: int, stop: int) -> Self:
        zero_points = self.zero_points
        if zero_points is not None:
            check_cut(start, 32 // self.bits)
            zero_points = zero_points[word_count(start, self.bits) : word_count(stop, self.bits)]
        return replace(
            self, weight=self.weight[start:stop], scale=self.scale[start:stop], zero_points=zero_points
        )

    def take_outputs(self, ids: Tensor) -> Self:
        zero_points = None
        if isinstance(zeros := self.zeros(), Tensor):
            shifts = self._shifts()
            kept = pad(zeros[ids], (0, 0, 0, -len(ids) % len(shifts))).unflatten(0, (-1, len(shifts)))
            zero_points = (kept << shifts).sum(1, dtype=torch.int32)
        return replace(self, weight=self.weight[ids], scale=self.scale[ids], zero_points=zero_points)

    def _shifts(self) -> Tensor:
        return torch.arange(0, 32, self.bits, dtype=torch.int32, device=self.weight.device)[:, None]


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _group_size(inputs: int, groups: int) -> int | None:
    """Of two or more groups, only one power of two gives that many."""
    return next((size for size in INTEGER_GROUPS if 1 < groups == -(-inputs // size)), None)

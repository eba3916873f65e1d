"""One EXL3 layer on its own, for use outside the drafter."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import read_matrix
from .formats.trellis import BLOCK
from .interface import Linear
from .selection import select_backend


class Exl3Linear:
    """A callable from [rows, in] to fp32 [rows, out]. Make one with `load`."""

    def __init__(self, product: Linear, in_widths: range, out_features: int, device: torch.device) -> None:
        self._product, self._in_widths, self._device = product, in_widths, device
        self.in_features = in_widths[-1]
        self.out_features = out_features

    @classmethod
    def load(
        cls,
        tensors: Mapping[str, Tensor],
        name: str,
        *,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> Self:
        """Reads `name.trellis` and its companions, and runs on the fast path of their device.

        A checkpoint pads both sizes to multiples of 128 and doesn't record the true ones. Without
        `in_features`, any input that pads to the stored width is zero-extended. Without
        `out_features`, the output includes the padding.
        """
        key = f"{name}.trellis"
        if key not in tensors:
            raise ValueError(f"{key} is missing")
        device = tensors[key].device
        matrix = read_matrix(tensors, name, in_features, out_features).map_tensors(Tensor.cpu)
        product = select_backend(device, torch.float32).linear([matrix], wide_sums=True)
        narrowest = in_features or matrix.in_features - BLOCK + 1
        return cls(product, range(narrowest, matrix.in_features + 1), matrix.out_features, device)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2 or x.shape[1] not in self._in_widths or not x.is_floating_point():
            raise ValueError(f"expected floats [rows, {self.in_features}], not {x.dtype} {list(x.shape)}")
        if x.device != self._device:
            raise ValueError(f"the input is on {x.device}, but the weights are on {self._device}")
        if x.shape[1] < self.in_features:
            x = pad(x, (0, self.in_features - x.shape[1]))
        return self._product(x.contiguous())

"""Kernels trust their arguments, so a wrong one is refused here rather than read out of bounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...formats import Matrix
from ...interface import Expert


def common_width(matrices: Sequence[Matrix]) -> int:
    widths = {matrix.in_features for matrix in matrices}
    if len(widths) != 1:
        raise ValueError(f"a product needs matrices of one input width, not {sorted(widths)}")
    return widths.pop()


def check_expert(expert: Expert, hidden: int) -> None:
    sizes, inner = [(matrix.in_features, matrix.out_features) for matrix in expert], expert.gate.out_features
    if sizes != [(hidden, inner), (hidden, inner), (inner, hidden)]:
        raise ValueError(f"an expert's gate, up and down of sizes {sizes} don't fit a width of {hidden}")


def check_input(x: Tensor, in_features: int, device: torch.device) -> None:
    if x.ndim != 2 or x.shape[1] != in_features or not x.is_floating_point():
        raise ValueError(f"expected floats [rows, {in_features}], not {x.dtype} {list(x.shape)}")
    if x.stride(1) != 1 and in_features > 1 and len(x):
        raise ValueError(f"the input needs unit stride along its rows, not {x.stride(1)}")
    if x.device != device:
        raise ValueError(f"the input is on {x.device}, but the weights are on {device}")


def check_choices(x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
    for name, tensor, dtype in (("expert_ids", expert_ids, torch.int64), ("weights", weights, torch.float32)):
        fits = tensor.shape == (len(x), expert_ids.shape[-1]) and tensor.is_contiguous()
        if not fits or tensor.dtype != dtype or tensor.device != x.device:
            raise ValueError(
                f"{name} must be contiguous {dtype} [{len(x)}, top_k] on {x.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )

"""The rows that every family's block starts from."""

import torch
from torch import Tensor


def block_rows(
    anchors: Tensor, lasts: Tensor, last_position: Tensor, noise_token: int, depth: int
) -> tuple[Tensor, Tensor]:
    """Each request's tokens [anchor, noise, ...] and their positions, clamped to `last_position`."""
    offsets = torch.arange(depth, device=anchors.device)
    tokens = torch.where(offsets == 0, anchors[:, None], noise_token)
    return tokens.flatten(), torch.minimum(lasts[:, None] + 1 + offsets, last_position).flatten()

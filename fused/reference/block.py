"""The rows that every family's block starts from."""

import torch
from torch import Tensor


def block_rows(
    anchor_rows: Tensor, noise_row: Tensor, lasts: Tensor, last_position: Tensor, depth: int
) -> tuple[Tensor, Tensor]:
    """Each request's embeddings [anchor, noise, ...] and their positions, clamped to `last_position`."""
    offsets = torch.arange(depth, device=lasts.device)
    rows = torch.where(offsets[:, None] == 0, anchor_rows[:, None], noise_row)
    return rows.flatten(0, 1), torch.minimum(lasts[:, None] + 1 + offsets, last_position).flatten()

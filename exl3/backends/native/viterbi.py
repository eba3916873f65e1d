"""The quantiser's search for each tile's best run of states."""

import torch
from torch import Tensor

from ...formats.trellis import Codebook, check_rate, codebook_values
from . import _kernels
from .tiers import find_tier


def nearest_states(tiles: Tensor, bits: float, codebook: Codebook, *, tier: str | None = None) -> Tensor:
    """Finite targets [tiles, 256] in ring order, to the int32 states [tiles, 256] of least squared error."""
    check_rate(bits, codebook)
    if tiles.shape[1:] != (256,):
        raise ValueError(f"expected tiles of shape [count, 256], not {list(tiles.shape)}")
    targets = tiles.to("cpu", torch.float32).contiguous()
    values = codebook_values(codebook).to(targets)
    states = torch.empty_like(targets, dtype=torch.int32)
    where = find_tier(tier).where()
    _kernels.viterbi(
        where, values.data_ptr(), round(2 * bits), targets.data_ptr(), len(tiles), states.data_ptr()
    )
    return states

"""The two ends of latent attention, between which all heads attend to one shared latent.

`up` is [heads, A + v, L], in any float dtype: from a latent of L channels to each head's A key channels and v
value channels. Applying it to queries and outputs instead of to the context keeps a context row at L + p.
"""

import torch
from torch import Tensor


def absorb_queries(
    queries: Tensor, up: Tensor, key_size: int, magnitude: float, dtype: torch.dtype
) -> Tensor:
    """fp32 [R, heads * (A + p)] to fp32 [R, heads * (L + p)]. The p rotary channels gain `magnitude`."""
    heads = queries.to(dtype).float().unflatten(1, (len(up), -1))
    absorbed = torch.einsum("rha,hal->rhl", heads[..., :key_size], up[:, :key_size].float())
    return torch.cat([absorbed, heads[..., key_size:] * magnitude], 2).flatten(1)


def expand_values(mixed: Tensor, up: Tensor, key_size: int) -> Tensor:
    """Activation [R, heads * L] to activation [R, heads * v]."""
    values = torch.einsum("rhl,hvl->rhv", mixed.float().unflatten(1, (len(up), -1)), up[:, key_size:].float())
    return values.to(mixed.dtype).flatten(1).contiguous()

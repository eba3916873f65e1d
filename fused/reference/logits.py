"""What some drafters do to the head's logits before any bias."""

import torch
from torch import Tensor


def scale_logits(base: Tensor, multiplier: float, cap: float) -> Tensor:
    """fp32 z = multiplier * base, and with a cap other than 0, cap * tanh(z / cap).

    An infinite logit stays so, to be reported.
    """
    logits = base * multiplier
    return torch.where(logits.isinf(), logits, (logits / cap).tanh_().mul_(cap)) if cap else logits

"""A sliding window that the config names and the model's mask ignores, as in a Llama made from a Mistral.

transformers' cache slides all the same. So in `generate` a prompt's tokens see all of it, and an answer's see
only the window.
"""

import sys
from typing import Any

import torch
from torch import Tensor

_WINDOWED_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class StrayWindow:
    def __init__(self, model: Any, cache_layers: list[Any]) -> None:
        self._model = model
        source = vars(sys.modules[type(model.get_decoder()).__module__])
        is_unmasked = "create_causal_mask" in source and not any(name in source for name in _WINDOWED_MASKS)
        sizes = {getattr(layer, "sliding_window", None) for layer in cache_layers if is_unmasked}
        self.size: int = min(filter(None, sizes), default=sys.maxsize)
        # One mask must serve every layer, and the other kinds of attention take none.
        takes_mask = model.config.get_text_config(decoder=True)._attn_implementation in ("eager", "sdpa")
        self.can_mask = self.size == sys.maxsize or (len(sizes) == 1 and takes_mask)

    def mask(self, start: int, rows: int) -> Tensor | None:
        """For rows of an answer from position `start`: additive, [1, 1, rows, cached rows + rows]."""
        if rows == 1 or start + rows <= self.size:
            return None
        device, dtype = self._model.device, self._model.dtype
        positions = torch.arange(max(start + 1 - self.size, 0), start + rows, device=device)
        distances = positions[-rows:, None] - positions
        is_hidden = (distances < 0) | (distances >= self.size)
        return (is_hidden.to(dtype) * torch.finfo(dtype).min)[None, None]

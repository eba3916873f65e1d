"""How exllamav3's exported states become the drafter's taps.

Its block n exports its own output, which is our tap n + 1. The export is the mean of any hyper-connection
streams, is clamped to float16's range, and lacks the scalar that ends a Gemma 4 block.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...client import ServerInfo
from ..fit import TargetShape

_LARGEST = 65504.0
_MOST_POSITIVE, _MOST_NEGATIVE = 0x7BFF, 0xFBFF  # its bits, and its negative's


def check_fit(model: Any, info: ServerInfo) -> None:
    """Raises ValueError unless the drafter was made for this model, and exllamav3 can give its taps."""
    config = model.config
    TargetShape(config.hidden_size, config.vocab_size, config.num_hidden_layers).check(info)
    for layer in info.tap_layers:
        if obstacle := _obstacle(model, layer):
            raise ValueError(f"the drafter taps layer {layer}, and {obstacle}")


def exported_layers(info: ServerInfo) -> set[int]:
    return {layer - 1 for layer in info.tap_layers}


def join_taps(states: Sequence[Any] | None, info: ServerInfo, rows: slice) -> np.ndarray:
    """[batch, rows, tap_width] on the host, from each layer's [batch, rows, hidden], lowest first."""
    layers, states = sorted(set(info.tap_layers)), states or ()
    if [state.shape[2:] for state in states] != [(info.hidden_size,)] * len(layers):
        raise ValueError(
            f"the drafter needs a state of {info.hidden_size} values from each of the layers {layers}, "
            f"and this model gives states of shapes {[tuple(state.shape) for state in states]}"
        )
    on_host = {layer: state[:, rows].cpu().numpy() for layer, state in zip(layers, states, strict=True)}
    return np.concatenate([on_host[layer] for layer in info.tap_layers], axis=2)


def clamped_rows(taps: np.ndarray) -> int:
    """Of float16 [rows, width]. It compares bits, since numpy's float16 arithmetic is slow."""
    is_high = taps.view(np.int16).max(axis=1) == _MOST_POSITIVE
    return int(np.count_nonzero(is_high | (taps.view(np.uint16).max(axis=1) == _MOST_NEGATIVE)))


def block_scalars(model: Any) -> dict[int, float]:
    """What a loaded model's blocks multiply their output by after exporting it, by tap layer."""
    blocks = (block for _, block in _blocks(model) if getattr(block, "layer_scalar_f", None) is not None)
    return {block.layer_idx + 1: block.layer_scalar_f for block in blocks}


def scale_taps(taps: np.ndarray, scalars: dict[int, float], info: ServerInfo) -> None:
    """In place, on float16 [rows, tap_width]."""
    import torch

    for index, layer in enumerate(info.tap_layers):
        if layer in scalars:
            columns = torch.from_numpy(taps).narrow(1, index * info.hidden_size, info.hidden_size)
            columns.mul_(scalars[layer]).clamp_(-_LARGEST, _LARGEST)


def _blocks(model: Any) -> list[tuple[int, Any]]:
    """Each with its place among the model's modules."""
    from exllamav3.modules import TransformerBlock

    return [(place, each) for place, each in enumerate(model.modules) if isinstance(each, TransformerBlock)]


def _obstacle(model: Any, layer: int) -> str | None:
    if layer == 0:
        return "exllamav3 doesn't export the embeddings that enter it"
    if getattr(model.config, "layer_map", None):
        return "a layer map has changed what enters it"
    if layer in getattr(model.config, "engram_layer_ids", ()):
        return "exllamav3 exports its input before the Engram module has added to it"
    places = [place for place, block in _blocks(model) if block.layer_idx == layer - 1]
    if not places:
        return "this architecture's blocks export no states in exllamav3"
    if places[-1] > model.last_kv_module_idx:
        return "exllamav3's prefill of this model stops before it"
    return None

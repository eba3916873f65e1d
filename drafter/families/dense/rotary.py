"""A dense drafter's RoPE. It inherits its target's settings, scaling included."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ..keys import Keys

_SCALED = ("linear", "llama3", "yarn")  # the kinds whose frequencies don't depend on a request's length


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...] = field(repr=False)  # radians per position, for each pair of channels
    magnitude: float  # multiplies queries and keys
    parameters: dict[str, Any] = field(compare=False)  # as a config's `rope_parameters`


def plain_rotary(theta: float, head_size: int) -> Rotary:
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size
    frequencies = 1 / theta**exponents  # in fp32, as in training: at large positions the last bit shows
    return Rotary(tuple(frequencies.tolist()), 1.0, {"rope_type": "default", "rope_theta": theta})


def parse_rotary(layer: Keys, head_size: int, max_positions: int) -> Rotary:
    key = "rope_parameters" if "rope_parameters" in layer else "rope_scaling"
    keys, older = layer.section(key, optional=True), layer.section("rope_scaling", optional=True)
    if any(keys.values.get(name) != value for name, value in older.values.items()):
        raise layer.bad("rope_scaling", "and rope_parameters disagree; keep one of them")
    if "sliding_attention" in keys:  # given by layer type, of which the trainer uses this one throughout
        keys = keys.section("sliding_attention")
    theta = (keys if "rope_theta" in keys else layer).positive("rope_theta")
    # On text, multimodal RoPE is the plain kind.
    kind = keys.choice("rope_type" if "rope_type" in keys else "type", "default", "mrope", *_SCALED)
    if kind not in _SCALED:
        return plain_rotary(theta, head_size)
    keys.choice("partial_rotary_factor", 1)
    parameters = keys.values | {"rope_type": kind, "rope_theta": theta}

    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        config = Qwen3Config(
            head_dim=head_size, max_position_embeddings=max_positions, rope_parameters=dict(parameters)
        )
        scaled, magnitude = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
        frequencies = tuple(scaled.tolist())
    except Exception as error:  # its validation raises several kinds
        raise layer.bad(key, f"is not valid {kind} scaling: {' '.join(str(error).split())}") from None
    if not all(0 < value < math.inf for value in (*frequencies, magnitude)):
        raise layer.bad(key, "gives frequencies that are not positive and finite")
    return Rotary(frequencies, float(magnitude), parameters)

"""A dense drafter's RoPE. It inherits its target's settings, scaling included."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..architectures import Architecture
from ..keys import Keys, Settings, Spelling

_LAYER_TYPES = ("full_attention", "sliding_attention")
_TRAINED_LENGTH = "original_max_position_embeddings"
_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# The kinds whose frequencies don't depend on a request's length, with the keys that transformers reads.
_SCALED = {
    "linear": ("factor",),
    "llama3": ("factor", _TRAINED_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _TRAINED_LENGTH, *_YARN),
}
# On text, multimodal RoPE is the plain kind.
_SPELLINGS = {
    "rope_type": [
        Spelling(name, lambda kind: "default" if kind == "mrope" else kind) for name in ("rope_type", "type")
    ]
}


@dataclass(frozen=True)
class Rotary:
    # Radians per position, for each pair that turns.
    frequencies: tuple[float, ...] = field(repr=False, metadata={"fingerprint": False})
    magnitude: float = field(metadata={"fingerprint": False})  # multiplies queries and keys
    # As a config's `rope_parameters`.
    parameters: dict[str, Any] = field(compare=False, metadata={"fingerprint": True})
    interleaved: bool = False  # channel 2j pairs with 2j + 1, and not j with j + the number of pairs


def plain_rotary(theta: float, head_size: int) -> Rotary:
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size
    frequencies = 1 / theta**exponents  # in fp32, as in training: at large positions the last bit shows
    return Rotary(tuple(frequencies.tolist()), 1.0, {"rope_type": "default", "rope_theta": theta})


def parse_rotary(layer: Settings, architecture: Architecture, head_size: int, max_positions: int) -> Rotary:
    rotary = _parse_frequencies(layer, architecture, head_size, max_positions)
    return replace(rotary, interleaved=not layer.get("rope_is_neox_style", bool, default=True))


def parse_latent_rotary(
    layer: Settings, architecture: Architecture, width: int, max_positions: int
) -> Rotary:
    """Latent attention follows DeepSeek, in its pairs and in what YaRN's two `mscale` keys mean."""
    rotary = _parse_frequencies(layer, architecture, width, max_positions)
    if 2 * len(rotary.frequencies) < width or "attention_factor" in rotary.parameters:
        raise layer.bad(
            "rope_parameters", "asks for partial RoPE or an attention_factor, and MLA has neither"
        )
    magnitude = _yarn_gain(rotary, "mscale", 1) / _yarn_gain(rotary, "mscale_all_dim", 0)
    return replace(rotary, magnitude=magnitude, interleaved=layer.get("rope_interleave", bool, default=True))


def latent_score_factor(rotary: Rotary) -> float:
    return _yarn_gain(rotary, "mscale_all_dim", 0) ** 2


def rotary_keys(rotary: Rotary, is_latent: bool) -> dict[str, Any]:
    if is_latent:
        return {"rope_interleave": rotary.interleaved}
    return {"rope_is_neox_style": False if rotary.interleaved else None}


def _yarn_gain(rotary: Rotary, key: str, default: float) -> float:
    if rotary.parameters["rope_type"] != "yarn":
        return 1.0
    keys = Keys(rotary.parameters, "rope_parameters.")
    weight = keys.get(key, int, float, default=default) and keys.positive(key, default)
    return 1 + 0.1 * weight * math.log(max(keys.positive("factor"), 1))


def _parse_frequencies(
    layer: Settings, architecture: Architecture, head_size: int, max_positions: int
) -> Rotary:
    own = [_own_section(layer, key, architecture) for key in ("rope_parameters", "rope_scaling")]
    keys, anywhere = Settings(own, _SPELLINGS), Settings([*own, *layer.sections], {})
    theta, kind = (
        anywhere.positive("rope_theta"),
        keys.choice("rope_type", "default", "proportional", *_SCALED),
    )
    factor = anywhere.positive("partial_rotary_factor", 1)
    if kind == "proportional" and factor <= 1:  # Gemma 4's: the whole head's pairs, of which the slowest rest
        whole, turning = plain_rotary(theta, head_size), int(factor * head_size // 2)
        frequencies = whole.frequencies[:turning] + (0.0,) * (head_size // 2 - turning)
        return Rotary(
            frequencies, 1.0, whole.parameters | {"rope_type": kind, "partial_rotary_factor": factor}
        )
    if kind == "default" and architecture.ignores_partial_rope:
        factor = 1
    width = keys.integer("rope_dim", 2, head_size, default=int(head_size * min(factor, 1)))
    if width % 2 or factor > 1:
        raise anywhere.bad(
            "rope_dim" if width % 2 and "rope_dim" in keys else "partial_rotary_factor",
            "must give an even number of a head's channels",
        )
    if kind == "default":
        rotary = plain_rotary(theta, width)
    else:
        homes = {name: anywhere if name == _TRAINED_LENGTH else keys for name in _SCALED[kind]}
        given = {name: home.find(name) for name, home in homes.items() if name in home}
        rotary = _scaled_rotary(keys, given | {"rope_type": kind, "rope_theta": theta}, width, max_positions)
    return replace(rotary, parameters=rotary.parameters | ({"rope_dim": width} if width < head_size else {}))


def _own_section(layer: Settings, key: str, architecture: Architecture) -> Keys:
    section = layer.section(key, optional=True)
    if not (given := [name for name in _LAYER_TYPES if name in section]):
        return section
    if architecture.rope_layer_type not in given:
        raise layer.bad(key, f"is given by layer type, and how a {architecture.name} reads that is unknown")
    for sibling in section.values:  # known not to matter
        section.find(sibling)
    return section.section(architecture.rope_layer_type)


def _scaled_rotary(keys: Keys, parameters: dict[str, Any], width: int, max_positions: int) -> Rotary:
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = parameters["rope_type"]
    try:
        config = Qwen3Config(
            head_dim=width, max_position_embeddings=max_positions, rope_parameters=dict(parameters)
        )
        scaled, magnitude = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
        frequencies = tuple(scaled.tolist())
    except Exception as error:  # its validation raises several kinds
        reason = " ".join(str(error).split())
        raise keys.bad("rope_type", f"comes with keys that are not valid {kind} scaling: {reason}") from None
    if not all(0 < value < math.inf for value in (*frequencies, magnitude)):
        raise keys.bad("rope_type", "comes with keys that give frequencies that are not positive and finite")
    return Rotary(frequencies, float(magnitude), parameters)

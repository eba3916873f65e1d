"""A dense drafter's attention: what its block rows see, and what is added to plain grouped-query heads."""

from dataclasses import dataclass
from typing import Any

from ...model.config import MAX_SIZE
from ..architectures import Architecture
from ..keys import Keys

MAX_LAYERS = 4096

_FULL, _SLIDING = "full_attention", "sliding_attention"
_KIND_KEY = "dspark_attention"  # our own: trainers tell the kinds apart by architecture
_LARGEST_HEAD = 1024
# field: (config key, greatest value)
_LATENT_SIZES = {
    "query_rank": ("q_lora_rank", MAX_SIZE),
    "rank": ("kv_lora_rank", _LARGEST_HEAD),
    "key_size": ("qk_nope_head_dim", _LARGEST_HEAD),
    "rotary_size": ("qk_rope_head_dim", 256),
    "value_size": ("v_head_dim", _LARGEST_HEAD),
}
Windows = tuple[int | None, ...]  # by layer; None where attention is full


@dataclass(frozen=True)
class LatentSizes:
    query_rank: int
    rank: int  # of the latent that keys and values are made from
    key_size: int  # a head's channels that come from the latent
    rotary_size: int  # the key channels that turn, which all heads share
    value_size: int


@dataclass(frozen=True)
class AttentionSpec:
    sliding_causal: bool = True  # inside the block
    full_causal: bool = False
    # With a window W, a row at q sees k if |q - k| < W. Otherwise all rows see the newest W context rows.
    window_per_row: bool = False
    bias: bool = False  # on all four projections
    sinks: bool = False
    value_scale: float = 1.0
    is_gemma: bool = False  # values are normed without a weight, and scores are not scaled
    keys_are_values: bool = False  # both start from one projection
    latent: LatentSizes | None = None


def parse_attention(keys: Keys, architecture: Architecture, stages: int) -> tuple[AttentionSpec, Windows]:
    size_key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
    sliding = _sliding_layers(keys, size_key, stages)
    causal = not keys.get("sliding_window_non_causal", bool, default=False)
    if keys.get("use_swa", bool, default=False) and not any(sliding):
        sliding, causal = [True] * stages, False
    everywhere = keys.get("is_causal", bool, default=None)
    per_row = keys.get("dspark_window_per_row", bool, default=architecture.window_per_row)
    kind = keys.choice(_KIND_KEY, "qwen3", "gemma4", "latent")
    if any(sliding) and not architecture.may_slide:
        raise keys.bad("layer_types", f"asks for sliding layers, which no {architecture.name} has")
    spec = AttentionSpec(
        sliding_causal=(causal if everywhere is None else everywhere) or not any(sliding),
        full_causal=bool(everywhere),
        window_per_row=per_row and any(sliding),
        bias=kind != "latent" and keys.get("attention_bias", bool, default=False),
        sinks=keys.get("attention_sink_bias", bool, default=False),
        value_scale=keys.positive("attention_value_scale", 1),
        is_gemma=kind == "gemma4",
        keys_are_values=kind == "gemma4" and keys.get("attention_k_eq_v", bool, default=False),
        latent=_latent_sizes(keys) if kind == "latent" else None,
    )
    size = keys.integer(size_key, 1, 1 << 31) + architecture.window_is_inclusive if any(sliding) else None
    return spec, tuple(size if slides else None for slides in sliding)


def parse_head_sizes(keys: Keys, spec: AttentionSpec, hidden_size: int, heads: int) -> dict[str, int]:
    """The config's `kv_heads` and `head_size`, which describe a ring row."""
    if spec.latent:
        return {"kv_heads": 1, "head_size": spec.latent.rank + spec.latent.rotary_size}
    count_key, size_key = _head_keys(spec)
    kv_heads = keys.integer(count_key, 1, heads, default=heads)
    if heads % kv_heads:
        raise keys.bad(count_key, "must divide num_attention_heads")
    default = 512 if spec.is_gemma else hidden_size // heads
    if (head_size := keys.integer(size_key, 2, _LARGEST_HEAD, default=default)) % 2:
        raise keys.bad(size_key, "must be even")
    return {"kv_heads": kv_heads, "head_size": head_size}


def attention_keys(
    spec: AttentionSpec, windows: Windows, kv_heads: int, head_size: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the drafter, and those of its layers."""
    sizes = dict(zip(_head_keys(spec), (kv_heads, head_size), strict=True))
    if spec.latent:
        sizes = {key: getattr(spec.latent, name) for name, (key, _) in _LATENT_SIZES.items()}
    own = {
        _KIND_KEY: "latent" if spec.latent else "gemma4" if spec.is_gemma else None,
        "attention_k_eq_v": spec.keys_are_values or None,
        "sliding_window_non_causal": not spec.sliding_causal,
        "is_causal": spec.full_causal or None,
        "dspark_window_per_row": spec.window_per_row or None,
        "attention_sink_bias": spec.sinks or None,
        "attention_value_scale": None if spec.value_scale == 1 else spec.value_scale,
    }
    return own, {
        **sizes,
        "layer_types": [_SLIDING if rows else _FULL for rows in windows],
        "sliding_window": next(filter(None, windows), None),
        "use_sliding_window": any(windows),
        "attention_bias": spec.bias,
    }


def _head_keys(spec: AttentionSpec) -> tuple[str, str]:
    count = "num_global_key_value_heads" if spec.keys_are_values else "num_key_value_heads"
    return count, "global_head_dim" if spec.is_gemma else "head_dim"


def _latent_sizes(keys: Keys) -> LatentSizes:
    sizes = LatentSizes(**{name: keys.integer(key, 1, most) for name, (key, most) in _LATENT_SIZES.items()})
    if sizes.rotary_size % 2:
        raise keys.bad("qk_rope_head_dim", "must be even")
    return sizes


def _sliding_layers(keys: Keys, size_key: str, stages: int) -> list[bool]:
    kinds = keys.get("layer_types", list, default=None)
    if kinds is None:  # the older way: the layers from `max_window_layers` on slide
        sliding = keys.get("use_sliding_window", bool, default=False) and size_key in keys
        first = keys.integer("max_window_layers", 0, MAX_LAYERS) if sliding else stages
        return [index >= first for index in range(stages)]
    if len(kinds) != stages or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise keys.bad("layer_types", f"must give {_FULL} or {_SLIDING} for each of the {stages} layers")
    return [kind == _SLIDING for kind in kinds]

"""A dense drafter's attention: what its block rows see, and what is added to plain grouped-query heads."""

from dataclasses import dataclass
from typing import Any

from ..architectures import Architecture
from ..keys import Keys

MAX_LAYERS = 4096

_FULL, _SLIDING = "full_attention", "sliding_attention"
Windows = tuple[int | None, ...]  # by layer; None where attention is full


@dataclass(frozen=True)
class AttentionSpec:
    sliding_causal: bool = True  # inside the block
    full_causal: bool = False
    # With a window W, a row at q sees k if |q - k| < W. Otherwise all rows see the newest W context rows.
    window_per_row: bool = False
    bias: bool = False  # on all four projections
    sinks: bool = False
    value_scale: float = 1.0


def parse_attention(keys: Keys, architecture: Architecture, stages: int) -> tuple[AttentionSpec, Windows]:
    size_key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
    sliding = _sliding_layers(keys, size_key, stages)
    causal = not keys.get("sliding_window_non_causal", bool, default=False)
    if keys.get("use_swa", bool, default=False) and not any(sliding):
        sliding, causal = [True] * stages, False
    everywhere = keys.get("is_causal", bool, default=None)
    per_row = keys.get("dspark_window_per_row", bool, default=architecture.window_per_row)
    spec = AttentionSpec(
        sliding_causal=(causal if everywhere is None else everywhere) or not any(sliding),
        full_causal=bool(everywhere),
        window_per_row=per_row and any(sliding),
        bias=keys.get("attention_bias", bool, default=False),
        sinks=keys.get("attention_sink_bias", bool, default=False),
        value_scale=keys.positive("attention_value_scale", 1),
    )
    size = keys.integer(size_key, 1, 1 << 31) + architecture.window_is_inclusive if any(sliding) else None
    return spec, tuple(size if slides else None for slides in sliding)


def attention_keys(spec: AttentionSpec, windows: Windows) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the drafter, and those of its layers."""
    own = {
        "sliding_window_non_causal": not spec.sliding_causal,
        "is_causal": spec.full_causal or None,
        "dspark_window_per_row": spec.window_per_row or None,
        "attention_sink_bias": spec.sinks or None,
        "attention_value_scale": None if spec.value_scale == 1 else spec.value_scale,
    }
    return own, {
        "layer_types": [_SLIDING if rows else _FULL for rows in windows],
        "sliding_window": next(filter(None, windows), None),
        "use_sliding_window": any(windows),
        "attention_bias": spec.bias,
    }


def _sliding_layers(keys: Keys, size_key: str, stages: int) -> list[bool]:
    kinds = keys.get("layer_types", list, default=None)
    if kinds is None:  # the older way: the layers from `max_window_layers` on slide
        sliding = keys.get("use_sliding_window", bool, default=False) and size_key in keys
        first = keys.integer("max_window_layers", 0, MAX_LAYERS) if sliding else stages
        return [index >= first for index in range(stages)]
    if len(kinds) != stages or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise keys.bad("layer_types", f"must give {_FULL} or {_SLIDING} for each of the {stages} layers")
    return [kind == _SLIDING for kind in kinds]

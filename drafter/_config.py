"""The drafter's part of a DeepSeek-V4.1 config.json, validated and under plain names."""

import math
from dataclasses import dataclass
from typing import Any

from ..fused._types import CANDIDATES
from ._errors import CheckpointError

COMPACT_KEY = "dspark_compact"
COMPACT_VERSION = 1
QUANTIZED_KEY = "dspark_format_version"  # in the quantization_config that `dspark quantize` writes
QUANTIZED_VERSION = 1
MAX_DEPTH = 16
MAX_GRAPH_BATCH = 64
MAX_GRAPH_ROWS = 4096

_MAX_SIZE = 1 << 24
# The maths is written for these settings, so a config that asks for others must not load.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "hidden_act": "silu",
}


@dataclass(frozen=True)
class Compact:
    """Our layout for small drafters: a pruned draft vocabulary, and the target's own embedding."""

    target: str
    embedding_tensor: str
    draft_vocab_size: int


@dataclass(frozen=True)
class V41Config:
    vocab_size: int
    hidden_size: int
    target_layers: int
    tap_layers: tuple[int, ...]  # the target layers that the taps enter
    max_positions: int
    stages: int
    block_size: int
    noise_token: int
    window: int
    heads: int
    head_size: int
    rotary_channels: int
    rope_theta: float
    query_rank: int
    output_groups: int
    output_rank: int
    experts: int
    top_k: int
    expert_size: int
    routed_scale: float
    swiglu_limit: float
    stream_copies: int
    sinkhorn_iterations: int
    mix_floor: float
    norm_eps: float
    markov_rank: int
    compact: Compact | None = None

    @property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size

    @property
    def draft_vocab_size(self) -> int:
        return self.compact.draft_vocab_size if self.compact else self.vocab_size


# field: (config key, least value, greatest value)
_INTEGERS = {
    "vocab_size": ("vocab_size", CANDIDATES, _MAX_SIZE),
    "hidden_size": ("hidden_size", 1, _MAX_SIZE),
    "target_layers": ("num_hidden_layers", 1, 4096),
    "max_positions": ("max_position_embeddings", 1, 1 << 31),
    "block_size": ("dspark_block_size", 1, MAX_DEPTH),
    "noise_token": ("dspark_noise_token_id", 0, _MAX_SIZE),
    "window": ("sliding_window", 1, 1 << 16),
    "heads": ("num_attention_heads", 1, 4096),
    "head_size": ("head_dim", 2, 4096),
    "rotary_channels": ("qk_rope_head_dim", 2, 4096),
    "query_rank": ("q_lora_rank", 1, _MAX_SIZE),
    "output_groups": ("o_groups", 1, 4096),
    "output_rank": ("o_lora_rank", 1, _MAX_SIZE),
    "experts": ("dspark_n_routed_experts", 1, 4096),
    "top_k": ("dspark_num_experts_per_tok", 1, 4096),
    "expert_size": ("moe_intermediate_size", 1, _MAX_SIZE),
    "stream_copies": ("hc_mult", 1, 16),
    "sinkhorn_iterations": ("hc_sinkhorn_iters", 1, 1000),
    "markov_rank": ("dspark_markov_rank", 1, _MAX_SIZE),
}
_NUMBERS = {
    "rope_theta": "rope_theta",
    "routed_scale": "routed_scaling_factor",
    "swiglu_limit": "swiglu_limit",
    "mix_floor": "hc_eps",
    "norm_eps": "rms_norm_eps",
}


def parse_config(document: Any) -> V41Config:
    model_type = document.get("model_type") if isinstance(document, dict) else None
    if model_type != "deepseek_v41":
        raise _bad(f"model_type is {model_type!r}, and only 'deepseek_v41' drafters are supported")
    quantization = document.get("quantization_config")
    if isinstance(quantization, dict) and QUANTIZED_KEY in quantization:
        _check_version(f"quantization_config.{QUANTIZED_KEY}", quantization[QUANTIZED_KEY], QUANTIZED_VERSION)
    keys = _field(document, "text_config", dict)
    for key, value in _FIXED.items():
        if keys.get(key, value) != value:
            raise _bad(f"{key} is {keys[key]!r}, and only {value!r} is supported")
    values: dict[str, Any] = {field: _integer(keys, *rule) for field, rule in _INTEGERS.items()}
    values |= {field: _positive_number(keys, key) for field, key in _NUMBERS.items()}

    layers = values["target_layers"]
    taps = _field(keys, "dspark_target_layer_ids", list)
    if not taps or any(type(layer) is not int or not 0 <= layer < layers for layer in taps):
        raise _bad(f"dspark_target_layer_ids must list layers from 0 to {layers - 1}, not {taps}")
    stage_ratios = _field(keys, "compress_ratios", list)[layers:]
    if not 1 <= len(stage_ratios) <= 64 or any(stage_ratios):
        raise _bad(f"compress_ratios must hold {layers} entries for the target, then a 0 for each stage")
    compact = _parse_compact(document, values["vocab_size"]) if COMPACT_KEY in document else None
    config = V41Config(tap_layers=tuple(taps), stages=len(stage_ratios), compact=compact, **values)
    _check_relations(config)
    return config


def config_document(config: V41Config) -> dict[str, Any]:
    """The inverse of `parse_config`."""
    keys: dict[str, Any] = {key: getattr(config, field) for field, (key, _, _) in _INTEGERS.items()}
    keys |= {key: getattr(config, field) for field, key in _NUMBERS.items()} | _FIXED
    keys["dspark_target_layer_ids"] = list(config.tap_layers)
    keys["compress_ratios"] = [0] * (config.target_layers + config.stages)
    document = {"model_type": "deepseek_v41", "text_config": keys}
    if config.compact:
        document[COMPACT_KEY] = {"format_version": COMPACT_VERSION, **vars(config.compact)}
    return document


def _parse_compact(document: dict[str, Any], vocab_size: int) -> Compact:
    keys = _field(document, COMPACT_KEY, dict)
    _check_version(f"{COMPACT_KEY}.format_version", keys.get("format_version"), COMPACT_VERSION)
    return Compact(
        _field(keys, "target", str),
        _field(keys, "embedding_tensor", str),
        _integer(keys, "draft_vocab_size", CANDIDATES, vocab_size),
    )


def _check_version(key: str, version: Any, known: int) -> None:
    if version != known:
        raise _bad(f"{key} is {version!r}, and this release reads only {known}; upgrade dspark-drafter")


def _check_relations(config: V41Config) -> None:
    if config.noise_token >= config.vocab_size:
        raise _bad("dspark_noise_token_id must be below vocab_size")
    if config.top_k > config.experts:
        raise _bad("dspark_num_experts_per_tok must not exceed dspark_n_routed_experts")
    if config.heads % config.output_groups:
        raise _bad("o_groups must divide num_attention_heads")
    if config.rotary_channels % 2 or config.rotary_channels > config.head_size:
        raise _bad("qk_rope_head_dim must be even, and at most head_dim")


def _field(keys: dict[str, Any], key: str, *types: type) -> Any:
    if key not in keys:
        hint = "; is this a target without a DSpark drafter?" if key.startswith("dspark_") else ""
        raise _bad(f"{key} is missing{hint}")
    if type(keys[key]) not in types:
        raise _bad(f"{key} is {keys[key]!r}; expected {' or '.join(kind.__name__ for kind in types)}")
    return keys[key]


def _integer(keys: dict[str, Any], key: str, least: int, greatest: int) -> int:
    value = _field(keys, key, int, float)
    if not least <= value <= greatest or value != int(value):
        raise _bad(f"{key} is {value}; expected a whole number from {least} to {greatest}")
    return int(value)


def _positive_number(keys: dict[str, Any], key: str) -> float:
    value = _field(keys, key, int, float)
    if not 0 < value < math.inf:
        raise _bad(f"{key} is {value}; expected a positive number")
    return float(value)


def _bad(problem: str) -> CheckpointError:
    return CheckpointError(f"config.json: {problem}")

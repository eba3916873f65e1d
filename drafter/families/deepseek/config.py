"""The drafter's part of a DeepSeek-V4.1 or V4 config.json."""

from dataclasses import dataclass
from typing import Any

from ....fused.types import CANDIDATES, KvFormat
from ...errors import CheckpointError
from ...model.config import MAX_DEPTH, MAX_SIZE, Config
from ..auditing import needs, refuse, refuse_skipped_maths
from ..conventions import Conventions
from ..key_table import REFUSED, SPELLINGS
from ..keys import Keys, Settings

V41, V4 = MODEL_TYPES = "deepseek_v41", "deepseek_v4"
COMPACT_KEY = "dspark_compact"
COMPACT_VERSION = 1

# The maths is written for these settings, so a config that asks for others must not load.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "hidden_act": "silu",
}
# Likewise, though DeepSeek's configs leave them unsaid.
_IMPLIED = {
    "sample_from_anchor": True,
    "rope_is_neox_style": False,
    "rope_interleave": True,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
# exllamav3 converts V4.1's Markov head under V4's names.
_V41_RENAMES = {"markov_head.markov_w1.": "markov_head.embed.", "markov_head.markov_w2.": "markov_head.head."}
# field: (config key, least value, greatest value)
_INTEGERS = {
    "vocab_size": ("vocab_size", CANDIDATES, MAX_SIZE),
    "hidden_size": ("hidden_size", 1, MAX_SIZE),
    "target_layers": ("num_hidden_layers", 1, 4096),
    "max_positions": ("max_position_embeddings", 1, 1 << 31),
    "block_size": ("dspark_block_size", 1, MAX_DEPTH),
    "noise_token": ("dspark_noise_token_id", 0, MAX_SIZE),
    "window": ("sliding_window", 1, 1 << 16),
    "heads": ("num_attention_heads", 1, 4096),
    "head_size": ("head_dim", 2, 4096),
    "rotary_channels": ("qk_rope_head_dim", 2, 4096),
    "query_rank": ("q_lora_rank", 1, MAX_SIZE),
    "output_groups": ("o_groups", 1, 4096),
    "output_rank": ("o_lora_rank", 1, MAX_SIZE),
    "expert_size": ("moe_intermediate_size", 1, MAX_SIZE),
    "stream_copies": ("hc_mult", 1, 16),
    "sinkhorn_iterations": ("hc_sinkhorn_iters", 1, 1000),
    "markov_rank": ("dspark_markov_rank", 1, MAX_SIZE),
}
_NUMBERS = {
    "rope_theta": "rope_theta",
    "routed_scale": "routed_scaling_factor",
    "swiglu_limit": "swiglu_limit",
    "mix_floor": "hc_eps",
    "norm_eps": "rms_norm_eps",
}
_EXPERT_COUNTS = {"experts": "n_routed_experts", "top_k": "num_experts_per_tok"}
_EXPERT_KEY_PREFIX = {V41: "dspark_", V4: ""}  # V4's drafter has as many experts as its target
_OWN_SPELLINGS = {
    each.name: names for names in SPELLINGS.values() for each in names if each.name.startswith("dspark_")
}
_TAP_IDS = {V41: "input", V4: "output"}


@dataclass(frozen=True)
class Compact:
    """Our layout for small drafters: a pruned draft vocabulary, and the target's own embedding."""

    target: str
    embedding_tensor: str
    draft_vocab_size: int


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(Config):
    family: str = V41
    target_layers: int
    heads: int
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
    compact: Compact | None = None

    @property
    def draft_vocab_size(self) -> int:
        return self.compact.draft_vocab_size if self.compact else self.vocab_size

    @property
    def target(self) -> str | None:
        return self.compact.target if self.compact else None

    @property
    def carries_pre(self) -> bool:
        """In V4.1 a site's pre serves the next sublayer. In V4 it serves its own, and the head has a site."""
        return self.family == V41

    @property
    def norms_query_heads(self) -> bool:
        return self.family == V4

    @property
    def ring_width(self) -> int:
        return self.head_size

    @property
    def reach(self) -> int:
        return self.window

    def kv_format(self, asked: str | None) -> KvFormat:
        match asked:
            case "none":
                return "none"
            case "v41" if self.head_size % 32 == 0:
                return "v41"
            case "v4" | None if (self.head_size - self.rotary_channels) % 64 == 0:
                return "v4"
            case "v4" | "v41" | None:
                raise ValueError(
                    f"the KV format {asked or 'v4'} can't cut heads of {self.head_size} channels into its "
                    "groups; use the KV format none"
                )
        raise ValueError(f"the KV format must be v4, v41 or none, not {asked!r}")


def parse_deepseek(document: Keys, conventions: Conventions) -> DeepSeekConfig:
    family = document.get("model_type", str)
    sections = [document.section("text_config", optional=True), document]
    keys = Settings(sections, SPELLINGS | _OWN_SPELLINGS)
    if "dspark_block_size" not in keys:
        raise keys.bad("dspark_block_size", "is missing: this is a target without a DSpark drafter")
    refuse(needs(keys, REFUSED))
    for key, value in (_FIXED | _IMPLIED).items():
        keys.choice(key, value)
    values: dict[str, Any] = {field: keys.integer(*rule) for field, rule in _INTEGERS.items()}
    values |= {field: keys.positive(key) for field, key in _NUMBERS.items()}
    for field, key in _EXPERT_COUNTS.items():
        values[field] = keys.integer(_EXPERT_KEY_PREFIX[family] + key, 1, 4096)

    layers, shift = values["target_layers"], conventions.tap_shift(_TAP_IDS[family])
    stage_ratios = keys.get("compress_ratios", list)[layers:]
    if not 1 <= len(stage_ratios) <= 64 or any(stage_ratios):
        raise keys.bad(
            "compress_ratios", f"must hold {layers} entries for the target, then a 0 for each stage"
        )
    config = DeepSeekConfig(
        family=family,
        tap_layers=tuple(layer + shift for layer in keys.integers("dspark_target_layer_ids", 0, layers - 1)),
        stages=len(stage_ratios),
        first_draft_row=conventions.first_draft_row("anchor"),
        compact=_parse_compact(document, values["vocab_size"]) if COMPACT_KEY in document else None,
        renames=_V41_RENAMES if family == V41 else {},
        **values,
    )
    _check_relations(config)
    _check_repeats(keys, config)
    refuse_skipped_maths(document, keys)
    return config


def config_document(config: DeepSeekConfig) -> dict[str, Any]:
    """The inverse of `parse_deepseek`."""
    family = config.family
    keys: dict[str, Any] = {key: getattr(config, field) for field, (key, _, _) in _INTEGERS.items()}
    keys |= {key: getattr(config, field) for field, key in _NUMBERS.items()} | _FIXED
    keys |= {
        _EXPERT_KEY_PREFIX[family] + key: getattr(config, field) for field, key in _EXPERT_COUNTS.items()
    }
    keys["dspark_target_layer_ids"] = [layer - (_TAP_IDS[family] == "output") for layer in config.tap_layers]
    keys["compress_ratios"] = [0] * (config.target_layers + config.stages)
    document: dict[str, Any] = {"model_type": family} | ({"text_config": keys} if family == V41 else keys)
    if config.compact:
        document[COMPACT_KEY] = {"format_version": COMPACT_VERSION, **vars(config.compact)}
    return document


def _parse_compact(document: Keys, vocab_size: int) -> Compact:
    keys = document.section(COMPACT_KEY)
    keys.require_version("format_version", COMPACT_VERSION)
    return Compact(
        keys.get("target", str),
        keys.get("embedding_tensor", str),
        keys.integer("draft_vocab_size", CANDIDATES, vocab_size),
    )


def _check_repeats(keys: Settings, config: DeepSeekConfig) -> None:
    """Keys that other tools add to say the same again. RoPE's scaling is the target's alone."""
    keys.choice("target_hidden_size", config.hidden_size)
    keys.choice("partial_rotary_factor", config.rotary_channels / config.head_size)
    keys.choice("eagle_aux_hidden_state_layer_ids", list(config.tap_layers))
    if keys.find("n_group") not in (None, 1, keys.find("topk_group")):
        raise keys.bad("n_group", "limits routing to groups of experts, which is not supported")
    rope = keys.get("rope_parameters", dict, default={})
    window_rope = rope["main"] if isinstance(rope.get("main"), dict) else rope  # as transformers saves it
    if window_rope.get("rope_theta") not in (None, config.rope_theta):
        raise keys.bad("rope_parameters", "and rope_theta disagree; keep one of them")


def _check_relations(config: DeepSeekConfig) -> None:
    rotary = config.rotary_channels
    for holds, rule in (
        (config.noise_token < config.vocab_size, "dspark_noise_token_id must be below vocab_size"),
        (config.top_k <= config.experts, "num_experts_per_tok must not exceed n_routed_experts"),
        (config.heads % config.output_groups == 0, "o_groups must divide num_attention_heads"),
        (
            rotary % 2 == 0 and rotary <= config.head_size,
            "qk_rope_head_dim must be even, and at most head_dim",
        ),
    ):
        if not holds:
            raise CheckpointError(f"config.json: {rule}")

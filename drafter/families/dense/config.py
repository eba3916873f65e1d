"""A dense drafter's config.json, in DeepSpec's flat format or in speculators'."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ....fused._types import CANDIDATES
from ..._config import MAX_DEPTH, MAX_SIZE, Config
from ..conventions import Conventions
from ..keys import Keys
from .attention import AttentionSpec
from .rotary import Rotary, parse_rotary

DEFAULT_WINDOW = 4096

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MAX_LAYERS = 4096
# field: (config key, least value, greatest value)
_LAYER_SIZES = {
    "vocab_size": ("vocab_size", CANDIDATES, MAX_SIZE),
    "hidden_size": ("hidden_size", 1, MAX_SIZE),
    "mlp_size": ("intermediate_size", 1, MAX_SIZE),
    "stages": ("num_hidden_layers", 1, 64),
    "heads": ("num_attention_heads", 1, 4096),
    "max_positions": ("max_position_embeddings", 1, 1 << 31),
}
# architecture: (what its tap ids mean, its block layout)
_FLAT_CONVENTIONS = {"Qwen3DSparkModel": ("output", "anchor"), "DFlashDraftModel": ("output", "mask")}
# Variants of DFlash change the maths with these keys. Ignoring one would only show as poor drafts.
_FIXED = {
    "attention_value_scale": 1,
    "is_neox_style": True,
    "logit_scale": 1,
    "tap_shift": 0,
    "no_rope_layers": [],
}


@dataclass(frozen=True, kw_only=True)
class DenseConfig(Config):
    window_is_adjustable: ClassVar[bool] = True

    family: str = "dense"
    window: int = DEFAULT_WINDOW
    heads: int
    kv_heads: int
    mlp_size: int
    rotary: Rotary
    sliding_windows: tuple[int | None, ...]  # by layer; None where attention is full
    attention: AttentionSpec = field(default_factory=AttentionSpec)
    confidence_reads_markov: bool = True
    pruned_vocab_size: int | None = None
    verifier: str | None = None

    @property
    def draft_vocab_size(self) -> int:
        return self.pruned_vocab_size or self.vocab_size

    @property
    def target(self) -> str | None:
        return self.verifier

    @property
    def ring_width(self) -> int:
        return 2 * self.kv_heads * self.head_size

    @property
    def reach(self) -> int | None:
        return max(rows or 0 for rows in self.sliding_windows) if all(self.sliding_windows) else None


def parse_speculators(keys: Keys, conventions: Conventions) -> DenseConfig:
    is_dspark = keys.get("speculators_model_type", str) == "dspark"
    about = keys.section("speculators_config", optional=True)
    block_size = keys.integer("block_size", 1, MAX_DEPTH)
    layout, doubt = _speculators_block_layout(keys, about, block_size, is_dspark)
    shift = conventions.tap_shift("input")
    return _parse(
        keys,
        keys.section("transformer_layer_config"),
        has_heads=is_dspark,
        tap_layers=tuple(
            layer + shift for layer in keys.integers("aux_hidden_state_layer_ids", 0, _MAX_LAYERS)
        ),
        first_draft_row=conventions.first_draft_row(layout, doubt),
        verifier=about.section("verifier", optional=True).get("name_or_path", str, default=None),
    )


def parse_flat(document: Keys, architecture: str, conventions: Conventions) -> DenseConfig:
    """The target's own config with the drafter's keys added, which DFlash nests in `dflash_config`."""
    keys = Keys(document.values | document.section("dflash_config", optional=True).values)
    if (architecture, keys.values.get("model_type")) == ("DSparkDraftModel", "qwen3"):
        architecture = "Qwen3DSparkModel"  # its other name
    for section in (keys, keys.section("rope_parameters", optional=True)):
        section.choice("partial_rotary_factor", 1)  # speculators leaves this key in, but never obeys it
    tap_ids, layout = _FLAT_CONVENTIONS.get(architecture, (None, None))
    if "markov_rank" in keys and architecture == "DFlashDraftModel":
        layout = None  # DSpark trainers reuse the name, with either layout
    if "sample_from_anchor" in keys:
        layout = "anchor" if keys.get("sample_from_anchor", bool) else "mask"
    tap_key = "target_layer_ids" if "target_layer_ids" in keys else "aux_hidden_state_layer_ids"
    if tap_key != "target_layer_ids":
        tap_ids = None
    unknown = f"the architecture {architecture or '(none)'} doesn't tell"
    shift = conventions.tap_shift(tap_ids, f"{unknown} how {tap_key} counts layers")
    return _parse(
        keys,
        keys,
        has_heads=architecture == "Qwen3DSparkModel",
        tap_layers=tuple(layer + shift for layer in keys.integers(tap_key, -shift, _MAX_LAYERS)),
        first_draft_row=conventions.first_draft_row(layout, f"{unknown} which block row drafts first"),
    )


def config_document(config: DenseConfig) -> dict[str, Any]:
    """The inverse of `parse_speculators`: that format can say all that a dense config holds."""
    layer: dict[str, Any] = {key: getattr(config, field) for field, (key, _, _) in _LAYER_SIZES.items()}
    layer |= {
        "model_type": "qwen3",
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": config.rotary.parameters,
        "layer_types": [_SLIDING if rows else _FULL for rows in config.sliding_windows],
        "sliding_window": next(filter(None, config.sliding_windows), None),
        "use_sliding_window": any(config.sliding_windows),
    }
    drafts = config.block_size - config.first_draft_row
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": config.verifier, "architectures": []},
        },
        "transformer_layer_config": layer,
        "num_target_layers": config.target_layers,
        "aux_hidden_state_layer_ids": list(config.tap_layers),
        "block_size": config.block_size,
        "sample_from_anchor": not config.first_draft_row,
        "mask_token_id": config.noise_token,
        "draft_vocab_size": config.draft_vocab_size,
        "sliding_window_non_causal": not config.attention.sliding_causal,
        "is_causal": config.attention.full_causal or None,
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla" if config.markov_kind == "none" else config.markov_kind,
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_reads_markov,
    }


def _speculators_block_layout(
    keys: Keys, about: Keys, block_size: int, is_dspark: bool
) -> tuple[str | None, str]:
    """The layout if it is certain, and otherwise the reason for doubt."""
    if "sample_from_anchor" in keys:
        return "anchor" if keys.get("sample_from_anchor", bool) else "mask", ""
    if not is_dspark:
        return "mask", ""
    methods = about.get("proposal_methods", list, default=[])
    counts = [method.get("speculative_tokens") for method in methods if isinstance(method, dict)]
    for layout, drafts in (("anchor", block_size), ("mask", block_size - 1)):
        if counts and all(count == drafts for count in counts):
            return layout, ""
    return None, "it has no sample_from_anchor, and its speculative_tokens doesn't show which was meant"


def _parse(keys: Keys, layer: Keys, *, has_heads: bool, **settled: Any) -> DenseConfig:
    """`has_heads` says whether the format's Markov and confidence heads are there unless turned off."""
    for key, value in _FIXED.items():
        keys.choice(key, value)
    keys.section("quantization_config", optional=True).choice("quant_method", "exl3")
    layer.choice("hidden_act", "silu")
    layer.choice("attention_bias", False)
    sizes: dict[str, Any] = {field: layer.integer(*rule) for field, rule in _LAYER_SIZES.items()}
    vocab_size, hidden_size, heads = sizes["vocab_size"], sizes["hidden_size"], sizes["heads"]
    keys.choice("target_hidden_size", hidden_size)
    kv_heads = layer.integer("num_key_value_heads", 1, heads, default=heads)
    if heads % kv_heads:
        raise layer.bad("num_key_value_heads", "must divide num_attention_heads")
    head_size = layer.integer("head_dim", 2, 1024, default=hidden_size // heads)
    if head_size % 2:
        raise layer.bad("head_dim", "must be even")
    rank = keys.integer("markov_rank", 0, MAX_SIZE, default=256 if has_heads else 0)
    draft_vocab_size = keys.integer("draft_vocab_size", CANDIDATES, vocab_size, default=vocab_size)
    target_layers = keys.integer("num_target_layers", 1, _MAX_LAYERS) if "num_target_layers" in keys else None
    if target_layers and max(settled["tap_layers"]) > target_layers:
        raise keys.bad("num_target_layers", f"is {target_layers}, and a tap lies beyond the last layer")
    config = DenseConfig(
        target_layers=target_layers,
        block_size=keys.integer("block_size", 1 + settled["first_draft_row"], MAX_DEPTH),
        noise_token=keys.integer("mask_token_id", 0, vocab_size - 1),
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=layer.positive("rms_norm_eps"),
        rotary=parse_rotary(layer, head_size, sizes["max_positions"]),
        **_masks(keys, layer, sizes["stages"]),
        markov_rank=rank,
        markov_kind=keys.choice("markov_head_type", "vanilla", "gated", "rnn") if rank else "none",
        confidence_head=keys.get("enable_confidence_head", bool, default=has_heads),
        confidence_reads_markov=rank > 0 and keys.get("confidence_head_with_markov", bool, default=True),
        pruned_vocab_size=draft_vocab_size if draft_vocab_size < vocab_size else None,
        **sizes,
        **settled,
    )
    return replace(config, window=min(DEFAULT_WINDOW, config.reach or DEFAULT_WINDOW))


def _masks(keys: Keys, layer: Keys, stages: int) -> dict[str, Any]:
    """What a block row sees. DFlash's own keys override the layer types."""
    key = "swa_window_size" if "swa_window_size" in layer else "sliding_window"
    windows = _sliding_windows(layer, key, stages)
    causal = not keys.get("sliding_window_non_causal", bool, default=False)
    if layer.get("use_swa", bool, default=False) and not any(windows):
        windows, causal = (layer.integer(key, 1, 1 << 31),) * stages, False
    everywhere = keys.get("is_causal" if "is_causal" in keys else "causal", bool, default=None)
    return {
        "sliding_windows": windows,
        "attention": AttentionSpec(causal if everywhere is None else everywhere, bool(everywhere)),
    }


def _sliding_windows(layer: Keys, key: str, stages: int) -> tuple[int | None, ...]:
    kinds = layer.get("layer_types", list, default=None)
    if kinds is None:  # the older way: the layers from `max_window_layers` on slide
        sliding = layer.get("use_sliding_window", bool, default=False) and key in layer
        first = layer.integer("max_window_layers", 0, _MAX_LAYERS) if sliding else stages
        kinds = [_SLIDING if index >= first else _FULL for index in range(stages)]
    if len(kinds) != stages or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise layer.bad("layer_types", f"must give {_FULL} or {_SLIDING} for each of the {stages} layers")
    return tuple(layer.integer(key, 1, 1 << 31) if kind == _SLIDING else None for kind in kinds)

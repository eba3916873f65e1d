"""A dense drafter's config.json, in DeepSpec's flat format or in speculators'."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ....fused.types import CANDIDATES
from ...model.config import MAX_DEPTH, MAX_SIZE, MAX_WINDOW, Config
from ..architectures import DRAFTER_SECTIONS, Architecture
from ..auditing import need, needs, refuse, refuse_skipped_maths
from ..conventions import Conventions
from ..key_table import REFUSED, SPELLINGS
from ..keys import Keys, Settings
from ..quantization import QUANTIZATION_KEY, check_whole
from .attention import AttentionSpec, attention_keys, parse_attention, parse_head_sizes
from .block import parse_first_draft_row, parse_taps, parse_target_layers
from .dflash2 import ConvolutionSpec, SelectorSpec, dflash2_keys, parse_convolution, parse_selector
from .logits import LogitSpec, logit_keys, parse_logits
from .mlp import MlpSpec, mlp_keys, parse_mlp
from .norms import NormSpec, norm_keys, parse_norms
from .rotary import Rotary, parse_latent_rotary, parse_rotary, rotary_keys

DEFAULT_WINDOW = 4096  # the most, where every layer has a ring

# field: (config key, least value, greatest value)
_LAYER_SIZES = {
    "vocab_size": ("vocab_size", CANDIDATES, MAX_SIZE),
    "hidden_size": ("hidden_size", 1, MAX_SIZE),
    "mlp_size": ("intermediate_size", 1, MAX_SIZE),
    "stages": ("num_hidden_layers", 1, 64),
    "heads": ("num_attention_heads", 1, 4096),
    "max_positions": ("max_position_embeddings", 1, 1 << 31),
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
    norms: NormSpec = field(default_factory=NormSpec)
    mlp: MlpSpec = field(default_factory=MlpSpec)
    logits: LogitSpec = field(default_factory=LogitSpec)
    convolution: ConvolutionSpec | None = None
    selector: SelectorSpec | None = None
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
        return self.head_size if self.attention.latent else 2 * self.kv_heads * self.head_size

    @property
    def reach(self) -> int | None:
        return self._sliding_reach if all(self.sliding_windows) else None

    @property
    def paged_stages(self) -> tuple[bool, ...]:
        return tuple(rows is None for rows in self.sliding_windows)

    @property
    def ring_reach(self) -> int:
        return min(self._sliding_reach, self.window) if any(self.sliding_windows) else 0

    @property
    def _sliding_reach(self) -> int:
        widest = max(rows or 0 for rows in self.sliding_windows)
        return max(widest - self.attention.window_per_row, 1)  # a row's own window includes the row


def parse_dense(
    document: Keys, architecture: Architecture, conventions: Conventions, stored: Collection[str] | None
) -> DenseConfig:
    sections = [*(document.section(name, optional=True) for name in DRAFTER_SECTIONS), document]
    if architecture.layer_section:
        sections.append(document.section(architecture.layer_section))
    keys = Settings(sections, SPELLINGS, architecture.implied)
    refuse(needs(keys, REFUSED))
    check_whole(document.section(QUANTIZATION_KEY, optional=True))

    sizes = _parse_sizes(keys)
    taps = parse_taps(keys, architecture, conventions)
    first_draft_row = parse_first_draft_row(keys, architecture, conventions)
    attention, sliding_windows = parse_attention(keys, architecture, sizes["stages"])
    sizes |= parse_head_sizes(keys, attention, sizes["hidden_size"], sizes["heads"])
    if attention.latent:
        rotary = parse_latent_rotary(keys, architecture, attention.latent.rotary_size, sizes["max_positions"])
    else:
        rotary = parse_rotary(keys, architecture, sizes["head_size"], sizes["max_positions"])
    verifier = document.section("speculators_config", optional=True).section("verifier", optional=True)
    config = DenseConfig(
        tap_layers=taps,
        first_draft_row=first_draft_row,
        block_size=keys.integer("block_size", 1 + first_draft_row, MAX_DEPTH),
        target_layers=parse_target_layers(keys, architecture, taps),
        noise_token=keys.integer("mask_token_id", 0, sizes["vocab_size"] - 1),
        norm_eps=keys.positive("rms_norm_eps"),
        rotary=rotary,
        sliding_windows=sliding_windows,
        attention=attention,
        norms=parse_norms(keys),
        mlp=parse_mlp(keys),
        logits=parse_logits(keys, architecture, sizes["hidden_size"]),
        convolution=parse_convolution(keys, sizes["hidden_size"]),
        selector=parse_selector(keys),
        verifier=verifier.get("name_or_path", str, default=None),
        renames=architecture.renames,
        **_parse_heads(keys, architecture, stored),
        **sizes,
    )
    refuse(_unpublished_mixes(keys, config))
    refuse_skipped_maths(document, keys)
    return replace(config, window=min(DEFAULT_WINDOW, config.reach) if config.reach else MAX_WINDOW)


def config_document(config: DenseConfig) -> dict[str, Any]:
    """The inverse of `parse_dense`, in speculators' format, which can say all that a dense config holds."""
    own, layer = attention_keys(config.attention, config.sliding_windows, config.kv_heads, config.head_size)
    own |= (
        norm_keys(config.norms)
        | logit_keys(config.logits)
        | dflash2_keys(config.convolution, config.selector)
    )
    own |= rotary_keys(config.rotary, bool(config.attention.latent))
    layer |= {key: getattr(config, name) for name, (key, _, _) in _LAYER_SIZES.items()}
    layer |= mlp_keys(config.mlp) | {
        "model_type": "qwen3",
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": config.rotary.parameters,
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
        **{key: value for key, value in own.items() if value is not None},
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla" if config.markov_kind == "none" else config.markov_kind,
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_reads_markov,
    }


def _unpublished_mixes(keys: Settings, config: DenseConfig) -> Iterator[str]:
    """No trainer or engine says how these would combine."""
    beside_selector = {
        "markov_rank": config.markov_rank > 0,
        "enable_confidence_head": config.confidence_head,
        "draft_vocab_size": config.pruned_vocab_size is not None,
        "logit_scale": config.logits.scale != 1,
    }
    for key, is_asked in beside_selector.items():
        if config.selector and is_asked:
            yield need(keys, "selector_rank", f"DFlash2's selector together with {key}")
    if config.convolution and config.norms.sandwich:
        yield need(keys, "conv_kernel_size", "DFlash2's convolutions in Gemma 4's layers")


def _parse_sizes(keys: Keys) -> dict[str, Any]:
    sizes = {name: keys.integer(*rule) for name, rule in _LAYER_SIZES.items()}
    vocab_size, hidden_size = sizes["vocab_size"], sizes["hidden_size"]
    keys.choice("target_hidden_size", hidden_size)
    drafted = keys.integer("draft_vocab_size", CANDIDATES, vocab_size, default=vocab_size)
    pruned = drafted if drafted < vocab_size else None
    return {**sizes, "pruned_vocab_size": pruned}


def _parse_heads(keys: Keys, architecture: Architecture, stored: Collection[str] | None) -> dict[str, Any]:
    rank = keys.integer("markov_rank", 0, MAX_SIZE, default=256 if architecture.has_heads else 0)
    kind = keys.choice("markov_head_type", "vanilla", "gated", "rnn")
    # ModelOpt's DSpark has neither a confidence head nor a key for one.
    is_stored = stored is None or any(name.startswith("confidence_head.") for name in stored)
    return {
        "markov_rank": rank,
        "markov_kind": kind if rank else "none",
        "confidence_head": keys.get(
            "enable_confidence_head", bool, default=architecture.has_heads and is_stored
        ),
        "confidence_reads_markov": keys.get("confidence_head_with_markov", bool, default=True) and rank > 0,
    }

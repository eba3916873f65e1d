"""The config keys that some trainer or engine reads as maths, under all their spellings.

Sizes are not here: the tensors' shapes check them. To support a key, move its row from `REFUSED` to `READ`
and read it into a spec. A row of `READ` that a family leaves unread is still refused there.
"""

from typing import Any, NamedTuple

from .keys import Spelling


class Key(NamedTuple):
    meaning: str
    neutral: tuple[Any, ...] = ()  # the values that change nothing
    also: tuple[str | Spelling, ...] = ()


def _negated(name: str) -> Spelling:
    return Spelling(name, lambda value: not value if isinstance(value, bool) else value)


_OFF, _ONE = (False,), (1,)

READ = {
    "block_size": Key("a block size", also=("dspark_block_size",)),
    "mask_token_id": Key("a mask token", also=("dspark_noise_token_id",)),
    "sample_from_anchor": Key("a block layout", also=("shift_label", _negated("dspark_bonus_anchor"))),
    "target_layer_ids": Key("taps", also=("dspark_target_layer_ids",)),
    "aux_hidden_state_layer_ids": Key("taps"),
    "eagle_aux_hidden_state_layer_ids": Key("taps"),
    "target_hidden_size": Key("taps of another width than the drafter's"),
    "markov_rank": Key("a Markov head", also=("dspark_markov_rank",)),
    "markov_head_type": Key("a kind of Markov head"),
    "enable_confidence_head": Key("a confidence head", also=("use_confidence_head",)),
    "confidence_head_with_markov": Key("a kind of confidence head"),
    "is_causal": Key("a causal block", _OFF, ("causal", "causal_head", "dflash_query_causal")),
    "sliding_window_non_causal": Key("causal sliding layers", (True,)),
    "use_swa": Key("sliding layers", _OFF),
    "swa_window_size": Key("a sliding window"),
    "dspark_window_per_row": Key("a sliding window for each block row", _OFF),
    "dspark_attention": Key("another kind of attention than Qwen3's"),
    "attention_bias": Key("attention biases", _OFF),
    "attention_sink_bias": Key("attention sinks", _OFF, ("add_swa_attention_sink_bias",)),
    "attention_value_scale": Key("a scale on attention's values", _ONE),
    "rope_is_neox_style": Key("interleaved RoPE", also=("is_neox_style",)),
    "partial_rotary_factor": Key("RoPE over part of a head"),
    "use_gemma_norm": Key("norms that multiply by 1 + w", _OFF),
    "hidden_act": Key("another activation than SiLU", ("silu",), ("hidden_activation",)),
    "input_embedding_scale": Key("a scale on the embedding", _ONE),
    "output_multiplier": Key("a scale on the head's logits", _ONE),
    "logits_mup_width_multiplier": Key("a divisor of the head's logits", _ONE),
    "final_logit_softcapping": Key("a cap on the logits", (0,)),
    "logit_scale": Key("a scale on the biased logits", _ONE),
    "dspark_sandwich_norms": Key("Gemma 4's norms around each sublayer", _OFF),
    "fc_norm": Key("a norm for each tap", _OFF),
    "conv_kernel_size": Key("DFlash2's convolutions", (0,)),
    "selector_rank": Key("DFlash2's selector", (0,)),
}
REFUSED = {
    "projector_type": Key("another head than DSpark's or DFlash's", ("dspark", "dflash")),
    "dspark_fixup_head_type": Key("another head than the Markov head", ("markov",)),
    "attention_mode": Key("attention that is not grouped-query", ("gqa", "mha")),
    "enable_qwen35_gated_q_proj": Key("a gate on attention's output", _OFF),
    "gating": Key("a gate on attention's output", _OFF),
    "mla_use_nope": Key("latent attention without RoPE", _OFF),
    "mla_use_output_gate": Key("a gate on latent attention", _OFF),
    "mla_use_qk_norm": Key("head norms in latent attention", _OFF),
    "draft_block_causal": Key("DSpine's causal block", _OFF),
    "no_rope_layers": Key("layers without RoPE", ([],)),
    "backbone_rotary_base": Key("MiMo's second RoPE base"),
    "mlp_bias": Key("biases in the MLP", _OFF),
    "enable_moe_block": Key("Gemma's experts", _OFF),
    "hidden_size_per_layer_input": Key("Gemma's per-layer inputs", (0,)),
    "num_kv_shared_layers": Key("layers that share keys and values", (0,)),
    "use_hc": Key("hyper-connections", _OFF),
    "log_snr_conditioning": Key("conditioning on a noise level", _OFF),
    "mtp_t1_residual": Key("a residual from an MTP layer", _OFF),
    "aux_hidden_stream": Key("taps other than the residual stream", ("prefix",)),
    "tap_shift": Key("shifted taps", (0,)),
}
# These may stand in a drafter's own section: training reads them, or they repeat what the tensors show.
INERT = frozenset(
    {
        "confidence_head_alpha",
        "num_anchors",
        "max_anchors",
        "loss_decay_gamma",
        "num_aux_layers",
        "has_embed_tokens",
        "has_lm_head",
        "mrope_section",  # on text, multimodal RoPE is the plain kind
        "mrope_interleaved",
    }
)


def _spellings(name: str, key: Key) -> list[Spelling]:
    return [Spelling(each) if isinstance(each, str) else each for each in (name, *key.also)]


SPELLINGS = {name: _spellings(name, key) for name, key in (READ | REFUSED).items()}

"""The dense architectures: what each one's trainer takes for granted, or why it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from ..errors import CheckpointError
from .keys import Keys

TAP_KEYS = ("target_layer_ids", "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids")
DRAFTER_SECTIONS = ("dflash_config", "dspark_config")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are those of an unknown one, whose conventions the user must give."""

    name: str = "(none)"
    refusal: str | None = None  # what it is, while it can't be served
    layer_section: str | None = None  # where the layers' keys are nested
    tap_key: str = "target_layer_ids"
    tap_ids: str | None = None
    block_layout: str | None = None  # unless `sample_from_anchor` says
    has_heads: bool = False  # Markov and confidence, unless they are turned off
    implied: Mapping[str, Any] = field(default_factory=dict)  # values for absent keys
    renames: Mapping[str, str] = field(default_factory=dict)  # parts of tensors' names, to the layout's
    borrows_vocabulary: bool = False  # its config has no vocab_size
    scales_embedding: bool = False  # by sqrt(hidden_size), as Gemma does
    may_slide: bool = True  # its trainer reads the keys that make layers slide
    window_per_row: bool = True  # a sliding window counts from each block row, and not from the anchor
    window_is_inclusive: bool = False  # it reaches one row further
    norms_last_tap: bool = False  # trained on transformers' hidden states, whose last is normed
    ignores_partial_rope: bool = False  # under plain RoPE its trainer turns the whole head regardless
    rope_layer_type: str | None = None  # whose RoPE serves all layers, if it is given by layer type


_DSPARK = Architecture(tap_ids="output", block_layout="anchor", has_heads=True)
_DFLASH = Architecture(tap_ids="output", block_layout="mask", norms_last_tap=True)
_GEMMA = Architecture(refusal="a drafter with Gemma layers of an unknown kind")
_SPECULATORS = Architecture(
    layer_section="transformer_layer_config",
    tap_key="aux_hidden_state_layer_ids",
    tap_ids="input",
    window_per_row=False,
    ignores_partial_rope=True,
    rope_layer_type="sliding_attention",
)

# By `speculators_model_type`.
_SPECULATORS_KINDS = {
    "dspark": replace(_SPECULATORS, has_heads=True),
    "dflash": replace(_SPECULATORS, block_layout="mask"),
    "dflash2": replace(
        _SPECULATORS,
        block_layout="mask",
        implied={
            "sliding_window_non_causal": True,
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
    ),
}
# By the first of `architectures`, alone or as "architecture/model_type". The first match counts.
_FLAT = {
    "Gemma4DSparkModel": replace(
        _DSPARK,
        may_slide=False,
        rope_layer_type="full_attention",
        implied={
            "dspark_attention": "gemma4",
            "dspark_sandwich_norms": True,
            "hidden_act": "gelu_pytorch_tanh",
        },
        scales_embedding=True,
    ),
    "*DSpark*/gemma*": _GEMMA,
    "*DFlash*/gemma*": _GEMMA,
    "Qwen3DSparkModel": replace(_DSPARK, ignores_partial_rope=True),
    "DSparkDraftModel/qwen3": _DSPARK,
    "Lfm2DSparkDraftModel": _DSPARK,
    "DFlashDraftModel": _DFLASH,
    "DFlash2DraftModel": _DFLASH,
    "MuseGlimmerAssistantModel": replace(
        _DFLASH,
        implied={
            "sliding_window_non_causal": True,
            "use_sliding_window": True,
            "max_window_layers": 0,
            "sliding_window": 2048,
        },
        renames={"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."},
        borrows_vocabulary=True,
        window_is_inclusive=True,
    ),
    "K3DSparkModel": replace(
        _DSPARK,
        may_slide=False,
        implied={"block_size": 7, "dspark_attention": "latent"},
        renames={"context_proj.": "fc.", "context_norm.": "hidden_norm.", "final_norm.": "norm."},
    ),
    "Qwen35DSparkModel": Architecture(refusal="a drafter with Qwen3.5's gated attention"),
    "DSparkMiniMaxDraftModel": Architecture(refusal="a drafter with MiniMax layers"),
    "DominoDraftModel": Architecture(refusal="a Domino drafter"),
    "*Eagle*": Architecture(refusal="an EAGLE drafter"),
    "*Medusa*": Architecture(refusal="a Medusa drafter"),
    "MLPSpeculator*": Architecture(refusal="an MLP drafter"),
}
# By a key, where the name is unknown. The first match counts.
_TELLING_KEYS = {
    "eagle_config": Architecture(refusal="an EAGLE drafter"),
    "medusa_num_heads": Architecture(refusal="a Medusa drafter"),
    **dict.fromkeys((*DRAFTER_SECTIONS, *TAP_KEYS), Architecture()),
    "draft_vocab_size": Architecture(refusal="an EAGLE-style drafter"),
}


def architecture_of(document: Keys) -> Architecture:
    name = str(next(iter(document.get("architectures", list, default=[])), "(none)"))
    model_type = document.get("model_type", str, default=None)
    if kind := document.get("speculators_model_type", str, default=None):
        found = [_SPECULATORS_KINDS.get(kind, Architecture(refusal=f"a speculators {kind} drafter"))]
    else:
        labels = name.lower(), f"{name}/{model_type}".lower()
        found = [
            row for pattern, row in _FLAT.items() if fnmatchcase(labels["/" in pattern], pattern.lower())
        ]
        found += [row for key, row in _TELLING_KEYS.items() if key in document.values]
    if not found:
        raise CheckpointError(
            f"config.json describes a model without a DSpark drafter (model_type is {model_type!r}). If it "
            "is the target, give the checkpoint of the drafter that was trained for it"
        )
    if found[0].refusal:
        raise CheckpointError(f"this is {found[0].refusal} ({name}), which this release can't run")
    return replace(found[0], name=name)

"""The names and shapes of a dense drafter's weights. Both formats use the same."""

from collections.abc import Collection

from ....exl3.formats import is_quantized
from ...model.layout import DRAFT_TO_TARGET, KEPT_TOKENS, Layout, MarkovNames
from .config import DenseConfig
from .self_attention import attention_shapes

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head"
MARKOV_EMBEDDING, MARKOV_PROJECTION = "markov_head.markov_w1.weight", "markov_head.markov_w2"
MARKOV_MIXERS = {"gated": "markov_head.gate_proj", "rnn": "markov_head.joint_proj"}
CONFIDENCE = "confidence_head.proj"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection"
CODEBOOKS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"

_TRAINING_ONLY = (KEPT_TOKENS, "verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")
_COMPONENTS = (
    ("norm", "norms"),
    ("layer_scalar", "norms"),
    ("_conv.", "convolutions"),
    ("candidate_selector", "selector"),
    ("self_attn", "attention linears"),
    ("mlp", "mlp"),
    ("_head", "markov"),
    ("", "tap projection"),
)


def dense_layout(config: DenseConfig, stored: Collection[str]) -> Layout:
    hidden, rank, kind = config.hidden_size, config.markov_rank, config.markov_kind
    tensors: dict[str, tuple[int, ...]] = {
        EMBEDDING: (config.vocab_size, hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    linears = {"fc": (config.tap_width, hidden), HEAD: (hidden, config.draft_vocab_size)}
    small: dict[str, tuple[int, int]] = {}  # linears that are never quantised here
    if config.norms.each_tap:
        tensors |= {f"fc_norm.{tap}.weight": (hidden,) for tap in range(len(config.tap_layers))}
    for layer in (f"layers.{index}" for index in range(config.stages)):
        attention = attention_shapes(config, f"{layer}.self_attn")
        tensors |= {
            f"{layer}.input_layernorm.weight": (hidden,),
            f"{layer}.post_attention_layernorm.weight": (hidden,),
            **attention.tensors,
        }
        linears |= {
            **attention.linears,
            f"{layer}.mlp.gate_proj": (hidden, config.mlp_size),
            f"{layer}.mlp.up_proj": (hidden, config.mlp_size),
            f"{layer}.mlp.down_proj": (config.mlp_size, hidden),
        }
        if config.norms.sandwich:
            tensors |= {f"{layer}.{side}_feedforward_layernorm.weight": (hidden,) for side in ("pre", "post")}
            tensors[f"{layer}.layer_scalar"] = (1,)
        if spec := config.convolution:
            for name in (f"{layer}.attention_conv", f"{layer}.mlp_conv"):
                tensors[f"{name}.base_kernel"] = (2, spec.rows, hidden)
                small[f"{name}.kernel_projection"] = (hidden, 2 * spec.rows * hidden // spec.group_size)
    if config.selector:
        tensors |= dict.fromkeys(CODEBOOKS, (config.vocab_size, config.selector.rank))
        small[SELECTOR_PROJECTION] = (hidden, config.selector.rank)

    heads: dict[str, tuple[int, int]] = {}
    if kind != "none":
        tensors[MARKOV_EMBEDDING] = (config.vocab_size, rank)
        heads[MARKOV_PROJECTION] = (rank, config.draft_vocab_size)
    if kind in MARKOV_MIXERS:
        inputs, outputs = (hidden + rank, rank) if kind == "gated" else (2 * rank + hidden, 3 * rank)
        heads[MARKOV_MIXERS[kind]] = (inputs, outputs)
        tensors[f"{MARKOV_MIXERS[kind]}.bias"] = (outputs,)
    if config.confidence_head:
        heads[CONFIDENCE] = (hidden + rank * config.confidence_reads_markov, 1)
        tensors[f"{CONFIDENCE}.bias"] = (1,)
    markov = None
    if kind == "vanilla":  # one fused op reads these weights: plain ones as tensors, others as matrices
        names = {name: name if is_quantized(stored, name) else f"{name}.weight" for name in heads}
        tensors |= {names[name]: sizes[::-1] for name, sizes in heads.items() if names[name] != name}
        heads = {name: sizes for name, sizes in heads.items() if names[name] == name}
        bias = f"{CONFIDENCE}.bias" if config.confidence_head else None
        markov = MarkovNames(MARKOV_EMBEDDING, names[MARKOV_PROJECTION], names.get(CONFIDENCE), bias)
    return Layout(
        tensors=tensors,
        linears=linears | small | heads,
        unquantized=frozenset(small | heads),
        ignored=frozenset(_TRAINING_ONLY if config.pruned_vocab_size else (*_TRAINING_ONLY, DRAFT_TO_TARGET)),
        embedding=EMBEDDING,
        head=HEAD,
        pruned=config.pruned_vocab_size is not None,
        markov=markov,
        components=_COMPONENTS,
    )

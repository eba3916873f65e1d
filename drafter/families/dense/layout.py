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

_TRAINING_ONLY = (KEPT_TOKENS, "verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")
_COMPONENTS = (
    ("norm", "norms"),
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

    small: dict[str, tuple[int, int]] = {}
    if kind != "none":
        tensors[MARKOV_EMBEDDING] = (config.vocab_size, rank)
        small[MARKOV_PROJECTION] = (rank, config.draft_vocab_size)
    if kind in MARKOV_MIXERS:
        inputs, outputs = (hidden + rank, rank) if kind == "gated" else (2 * rank + hidden, 3 * rank)
        small[MARKOV_MIXERS[kind]] = (inputs, outputs)
        tensors[f"{MARKOV_MIXERS[kind]}.bias"] = (outputs,)
    if config.confidence_head:
        small[CONFIDENCE] = (hidden + rank * config.confidence_reads_markov, 1)
        tensors[f"{CONFIDENCE}.bias"] = (1,)
    markov = None
    if kind == "vanilla":  # one fused op reads these weights: plain ones as tensors, others as matrices
        names = {name: name if is_quantized(stored, name) else f"{name}.weight" for name in small}
        tensors |= {names[name]: sizes[::-1] for name, sizes in small.items() if names[name] != name}
        small = {name: sizes for name, sizes in small.items() if names[name] == name}
        bias = f"{CONFIDENCE}.bias" if config.confidence_head else None
        markov = MarkovNames(MARKOV_EMBEDDING, names[MARKOV_PROJECTION], names.get(CONFIDENCE), bias)
    return Layout(
        tensors=tensors,
        linears=linears | small,
        unquantized=frozenset(small),
        ignored=frozenset(_TRAINING_ONLY if config.pruned_vocab_size else (*_TRAINING_ONLY, DRAFT_TO_TARGET)),
        embedding=EMBEDDING,
        head=HEAD,
        pruned=config.pruned_vocab_size is not None,
        markov=markov,
        components=_COMPONENTS,
    )

"""The names and shapes of a V4.1 or V4 drafter's weights."""

from collections.abc import Collection

from ....exl3.formats.trellis import BLOCK
from ...model.layout import DRAFT_TO_TARGET, Bank, Layout, MarkovNames, slice_names
from .config import V4, DeepSeekConfig

EMBEDDING, HEAD = "embed.weight", "head"

# From exllamav3's --embed_bits. No kernel reads it, so the embedding is then borrowed from the target.
_QUANTIZED_EMBEDDING = "embed.trellis", "embed.signs"
_COMPONENTS = (
    ("main_proj", "tap projection"),
    ("attn.wo_a", "wo_a"),
    ("attn.w", "attention linears"),
    ("markov_head", "markov"),
    ("experts", "experts"),
    ("ffn.gate", "routers"),
    ("", "norms and mixes"),
)


def is_drafter_tensor(name: str) -> bool:
    """Everything else in a checkpoint belongs to the target, the root `norm.weight` included."""
    return name.partition(".")[0] in ("mtp", "embed", HEAD, DRAFT_TO_TARGET)


def deepseek_layout(config: DeepSeekConfig, stored: Collection[str] = ()) -> Layout:
    hidden, copies, last = config.hidden_size, config.stream_copies, f"mtp.{config.stages - 1}"
    mixes, all_heads = 2 * copies + copies * copies, config.heads * config.head_size
    groups = config.output_groups
    reduced = groups * config.output_rank
    sides = ("markov_w1", "markov_w2") if config.family == V4 else ("embed", "head")
    embedding, projection = (f"{last}.markov_head.{side}.weight" for side in sides)
    confidence = f"{last}.confidence_head.proj.weight"
    tensors: dict[str, tuple[int, ...]] = {
        EMBEDDING: (config.vocab_size, hidden),
        "mtp.0.main_norm.weight": (hidden,),
        f"{last}.norm.weight": (hidden,),
        embedding: (config.draft_vocab_size, config.markov_rank),
        projection: (config.draft_vocab_size, config.markov_rank),
        confidence: (1, hidden + config.markov_rank),
    }
    if not config.carries_pre:
        tensors |= {
            f"{last}.hc_head_fn": (copies, copies * hidden),
            f"{last}.hc_head_base": (copies,),
            f"{last}.hc_head_scale": (1,),
        }
    linears = {"mtp.0.main_proj": (config.tap_width, hidden), HEAD: (hidden, config.draft_vocab_size)}
    banks = {}
    stages = [f"mtp.{index}" for index in range(config.stages)]
    for stage in stages:
        for sublayer in ("attn", "ffn"):
            tensors |= {
                f"{stage}.{sublayer}_norm.weight": (hidden,),
                f"{stage}.hc_{sublayer}_fn": (mixes, copies * hidden),
                f"{stage}.hc_{sublayer}_base": (mixes,),
                f"{stage}.hc_{sublayer}_scale": (3,),
            }
        tensors |= {
            f"{stage}.attn.q_norm.weight": (config.query_rank,),
            f"{stage}.attn.kv_norm.weight": (config.head_size,),
            f"{stage}.attn.attn_sink": (config.heads,),
            f"{stage}.ffn.gate.bias": (config.experts,),
        }
        linears |= {
            f"{stage}.attn.wq_a": (hidden, config.query_rank),
            f"{stage}.attn.wq_b": (config.query_rank, all_heads),
            f"{stage}.attn.wkv": (hidden, config.head_size),
            **_grouped_linears(f"{stage}.attn.wo_a", groups, all_heads // groups, config.output_rank, stored),
            f"{stage}.attn.wo_b": (reduced, hidden),
            f"{stage}.ffn.gate": (hidden, config.experts),
        }
        widen, narrow = (hidden, config.expert_size), (config.expert_size, hidden)
        *routed, shared = experts = expert_names(f"{stage}.ffn", config)
        banks[f"{stage}.ffn"] = Bank(routed, shared, config.swiglu_limit)
        for expert in experts:
            linears |= {f"{expert}.w1": widen, f"{expert}.w3": widen, f"{expert}.w2": narrow}
    unquantized = {f"{stage}.ffn.gate" for stage in stages}  # a router's errors change which experts run
    if config.output_rank % BLOCK:  # EXL3 could not be cut into its groups
        unquantized |= {f"{stage}.attn.wo_a" for stage in stages} & linears.keys()
    return Layout(
        tensors=tensors,
        linears=linears,
        unquantized=frozenset(unquantized),
        ignored=frozenset([*_QUANTIZED_EMBEDDING, *(f"{stage}.ffn.gate.bias_vl" for stage in stages)]),
        embedding=EMBEDDING,
        head=HEAD,
        target_embedding=config.compact.embedding_tensor if config.compact else None,
        pruned=config.compact is not None,
        markov=MarkovNames(embedding, projection, confidence),
        banks=banks,
        components=_COMPONENTS,
    )


def _grouped_linears(
    name: str, groups: int, inputs: int, outputs: int, stored: Collection[str]
) -> dict[str, tuple[int, int]]:
    """One linear with every group's outputs, or one for each group if the checkpoint has it so."""
    slices = slice_names(name, groups)
    if any(f"{part}.{suffix}" in stored for part in slices for suffix in ("trellis", "weight")):
        return dict.fromkeys(slices, (inputs, outputs))
    return {name: (inputs, groups * outputs)}


def expert_names(prefix: str, config: DeepSeekConfig) -> list[str]:
    """The routed experts in order, then the shared one."""
    return [*(f"{prefix}.experts.{index}" for index in range(config.experts)), f"{prefix}.shared_experts"]

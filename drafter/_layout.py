"""The names and shapes of a V4.1 drafter's weights, all derived from its config."""

from dataclasses import dataclass

from ._config import V41Config

EMBEDDING = "embed.weight"
DRAFT_TO_TARGET = "d2t"
EXPERT_MATRICES = ("w1", "w3", "w2")  # gate, up, down


@dataclass(frozen=True)
class Layout:
    tensors: dict[str, tuple[int, ...]]  # float tensors, stored as they are used
    linears: dict[str, tuple[int, int]]  # (in, out), each stored as EXL3, FP8 or dense
    ignored: frozenset[str]  # may be stored, and is never read


def is_drafter_tensor(name: str) -> bool:
    """Everything else in a checkpoint belongs to the target, the root `norm.weight` included."""
    return name.partition(".")[0] in ("mtp", "embed", "head", DRAFT_TO_TARGET)


def component_of(name: str) -> str:
    """The row of the memory table and of the time breakdown that a weight belongs to."""
    for marker, component in (
        ("main_proj", "tap projection"),
        ("attn.wo_a", "wo_a"),
        ("attn.w", "attention linears"),
        ("markov_head", "markov"),
        ("experts", "experts"),
        ("ffn.gate", "routers"),
    ):
        if marker in name:
            return component
    return {"embed": "embedding", "head": "head", DRAFT_TO_TARGET: "head"}.get(
        name.partition(".")[0], "norms and mixes"
    )


def v41_layout(config: V41Config) -> Layout:
    hidden, copies, last = config.hidden_size, config.stream_copies, f"mtp.{config.stages - 1}"
    mixes, all_heads = 2 * copies + copies * copies, config.heads * config.head_size
    reduced = config.output_groups * config.output_rank
    tensors: dict[str, tuple[int, ...]] = {
        EMBEDDING: (config.vocab_size, hidden),
        "mtp.0.main_norm.weight": (hidden,),
        f"{last}.norm.weight": (hidden,),
        f"{last}.markov_head.embed.weight": (config.draft_vocab_size, config.markov_rank),
        f"{last}.markov_head.head.weight": (config.draft_vocab_size, config.markov_rank),
        f"{last}.confidence_head.proj.weight": (1, hidden + config.markov_rank),
    }
    linears = {"mtp.0.main_proj": (config.tap_width, hidden), "head": (hidden, config.draft_vocab_size)}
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
            f"{stage}.attn.wo_a": (all_heads // config.output_groups, reduced),
            f"{stage}.attn.wo_b": (reduced, hidden),
            f"{stage}.ffn.gate": (hidden, config.experts),
        }
        widen, narrow = (hidden, config.expert_size), (config.expert_size, hidden)
        for expert in expert_names(f"{stage}.ffn", config):
            linears |= {f"{expert}.w1": widen, f"{expert}.w3": widen, f"{expert}.w2": narrow}
    return Layout(tensors, linears, frozenset(f"{stage}.ffn.gate.bias_vl" for stage in stages))


def expert_names(prefix: str, config: V41Config) -> list[str]:
    """The routed experts in order, then the shared one."""
    return [*(f"{prefix}.experts.{index}" for index in range(config.experts)), f"{prefix}.shared_experts"]

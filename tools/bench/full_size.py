"""The serving drafter at full size on the meta device: real launches, with no memory and no card."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...drafter import Drafter
from ...drafter.checkpoint.weights import Weights
from ...drafter.checks.recorder import Recording, record
from ...drafter.checks.synthetic import named_weights
from ...drafter.runtime.runner import GraphKey
from ...exl3.backends.triton import TritonBackend
from ...exl3.launch import Launch, intercept_launches
from ..compile import SHARED_MEMORY_LIMITS, compile_launches, distinct_launches
from ..progress import progress_bar
from .traffic import GREEDY_SURVIVORS, SAMPLED_SURVIVORS, Traffic, count_traffic, distinct_experts


def outline_drafter(weights: Weights, **options: Any) -> Drafter:
    device, dtype = torch.device("meta"), torch.bfloat16
    return Drafter(weights, TritonBackend(device, dtype), device, dtype, **options)


def decode_round(drafter: Drafter, batch: int = 1, sampled: bool = False) -> GraphKey:
    """Every request inserts its anchor and a whole block of accepted drafts, and drafts the next."""
    block = drafter.info.block_size
    drafts = block - drafter.info.first_draft_row
    return GraphKey(batch, block, drafts, batch * (drafts + 1), sampled)


def record_step(drafter: Drafter, key: GraphKey) -> Recording:
    return record(partial(drafter.probe.runner.run_eagerly, key), run_launches=False)


def record_default_graphs(synthetic: str) -> tuple[Drafter, dict[GraphKey, Recording]]:
    drafter = outline_drafter(named_weights(synthetic, meta=True))
    drafter.capture(sampled=True)
    return drafter, {key: record_step(drafter, key) for key in drafter.probe.runner.keys}


def audit(synthetic: str, architecture: int, batch_sizes: Sequence[int]) -> dict[str, Any]:
    if architecture not in SHARED_MEMORY_LIMITS:
        raise ValueError(f"--architecture must be {' or '.join(map(str, SHARED_MEMORY_LIMITS))}")
    drafter, recordings = record_default_graphs(synthetic)
    counts = count(drafter, batch_sizes)
    steps = [
        *recordings.values(),
        *(record_step(drafter, decode_round(drafter, size)) for size in batch_sizes),
    ]
    launches = distinct_launches(launch for recording in steps for launch in recording.launches)
    kernels = []
    with progress_bar(f"Compiling for sm_{architecture}", len(launches)) as advance:
        for compiled in compile_launches(launches, architecture):
            kernels.append(compiled.usage)
            advance(1)
    return {
        "weights": f"synthetic {synthetic}",
        "architecture": architecture,
        "shared_limit_bytes": SHARED_MEMORY_LIMITS[architecture],
        "kernels": kernels,
        **counts,
    }


def count(drafter: Drafter, batch_sizes: Sequence[int]) -> dict[str, Any]:
    """All that needs no compiler. The drafter comes with its default graphs, and gains these batch sizes."""
    weights = drafter.probe.weights
    defaults = {
        "round_launches": len(record_step(drafter, decode_round(drafter)).work),
        "memory_bytes": drafter.memory_table(),
        "host_memory_bytes": {
            "embedding": weights.tensor_outline(weights.layout.embedding).nbytes
            - drafter.memory_table().get("embedding", 0),
            "buffers": drafter.probe.runner.inputs.nbytes,
        },
        "full_step": {
            kind: _graphs_of_full_step(drafter, sampled)
            for kind, sampled in (("greedy", False), ("sampled", True))
        },
    }
    drafter.capture(batch_sizes, sampled=True)
    guessed: set[str] = set()
    rounds = [_count_rounds(drafter, batch, guessed) for batch in batch_sizes]
    return defaults | {"rounds": rounds, "assumptions": _assumptions(drafter), "guessed": sorted(guessed)}


def round_traffic(drafter: Drafter, key: GraphKey) -> Traffic:
    top_k = getattr(drafter.probe.config, "top_k", 0)
    return count_traffic(record_step(drafter, key), record_step(drafter, key), key.batch, top_k)


def _count_rounds(drafter: Drafter, batch: int, guessed: set[str]) -> dict[str, Any]:
    config: Any = drafter.probe.config
    result: dict[str, Any] = {"batch": batch, "distinct_experts": None}
    if drafter.probe.weights.layout.banks:
        result["distinct_experts"] = distinct_experts(config.experts, config.top_k, batch * config.block_size)
    for kind, sampled in (("greedy", False), ("sampled", True)):
        key = decode_round(drafter, batch, sampled)
        traffic = round_traffic(drafter, key)
        guessed |= traffic.guessed
        result[kind] = {
            "launches": len(record_step(drafter, key).work),
            "bytes_read": round(traffic.total.read),
            "bytes_loaded": round(traffic.total.loaded),
            "by_kernel": {
                name: {"bytes_read": round(read), "bytes_loaded": round(loaded)}
                for name, (read, loaded) in traffic.by_kernel.items()
            },
        }
    return result | {"sampled_over_greedy": result["sampled"]["bytes_read"] / result["greedy"]["bytes_read"]}


def _graphs_of_full_step(drafter: Drafter, sampled: bool) -> dict[str, int]:
    """Takes a real step for every slot, with counters in place of the graphs."""
    runner, slots = drafter.probe.runner, range(drafter.info.slots)
    rows = decode_round(drafter).insert_rows
    replayed: list[GraphKey] = []
    eager: list[Launch] = []
    graphs, runner.graphs = runner.graphs, {key: partial(replayed.append, key) for key in runner.graphs}
    with intercept_launches(eager.append):
        drafter.step(
            slots,
            [0] * len(slots),
            [rows - 1] * len(slots),
            tap_slots=[slot for slot in slots for _ in range(rows)],
            tap_positions=[*range(rows)] * len(slots),
            taps=torch.zeros(len(slots) * rows, drafter.info.tap_width),
            sampling=[None] * len(slots) if sampled else None,
        )
    runner.graphs = graphs
    drafter.reset_slots(slots)
    drafts = sum(key.batch > 0 for key in replayed)
    return {
        "requests": len(slots),
        "draft_graphs": drafts,
        "insert_graphs": len(replayed) - drafts,
        "eager_launches": len(eager),
    }


def _assumptions(drafter: Drafter) -> list[str]:
    assumptions = [
        f"Every request has a full window, {drafter.info.window:,} rows, and had all its drafts accepted.",
        "Products run with their default tiles, untuned. Writes are not counted.",
    ]
    if drafter.probe.weights.layout.markov:
        assumptions.append(
            f"{GREEDY_SURVIVORS:.2%} of tokens survive the Markov screen, or {SAMPLED_SURVIVORS:.1%} for "
            "sampled drafts, as on real text with the bundled drafter. Requests' survivors are independent."
        )
    if drafter.probe.weights.layout.banks:
        assumptions.append(
            "Rows choose their experts independently and evenly, which gives `distinct_experts`."
        )
    return assumptions

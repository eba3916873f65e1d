"""The serving drafter at full size on the meta device: real launches, with no memory and no card."""

from functools import partial
from typing import Any

import torch

from ...drafter import Drafter
from ...drafter._recorder import Recording, record
from ...drafter._runner import GraphKey
from ...drafter._synthetic import named_weights
from ...exl3._triton import TritonBackend
from .._compile import SHARED_MEMORY_LIMITS, compile_launch, distinct_launches
from .._progress import progress_bar


def batch_1_round(drafter: Drafter) -> GraphKey:
    block = drafter.info.block_size
    return GraphKey(batch=1, depth=block, n_out=block, insert_rows=block + 1)


def record_default_graphs(synthetic: str) -> tuple[Drafter, dict[GraphKey, Recording]]:
    device, dtype = torch.device("meta"), torch.bfloat16
    drafter = Drafter(named_weights(synthetic, meta=True), TritonBackend(device, dtype), device, dtype)
    drafter.capture(sampled=True)
    runner = drafter._runner
    return drafter, {key: record(partial(runner.run_eagerly, key), run_launches=False) for key in runner.keys}


def audit(synthetic: str, architecture: int) -> dict[str, Any]:
    if architecture not in SHARED_MEMORY_LIMITS:
        raise ValueError(f"--architecture must be {' or '.join(map(str, SHARED_MEMORY_LIMITS))}")
    drafter, recordings = record_default_graphs(synthetic)
    launches = distinct_launches(launch for recording in recordings.values() for launch in recording.launches)
    kernels = []
    with progress_bar(f"Compiling for sm_{architecture}", len(launches)) as advance:
        for launch in launches:
            compiled = compile_launch(launch, architecture)
            fields = ("name", "warps", "registers", "shared_bytes", "local_bytes")
            kernels.append({field: getattr(compiled, field) for field in fields})
            advance(1)
    return {
        "weights": f"synthetic {synthetic}",
        "architecture": architecture,
        "shared_limit_bytes": SHARED_MEMORY_LIMITS[architecture],
        "kernels": kernels,
        "round_launches": len(recordings[batch_1_round(drafter)].work),
        "memory_bytes": drafter.memory_table(),
    }

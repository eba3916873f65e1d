"""The checks behind `dspark doctor`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from ..drafter import Drafter, SelfCheckError
from ..drafter.checkpoint.weights import Weights
from ..drafter.checks.recorder import record
from ..drafter.checks.self_check import check_replay, compare_kernels
from ..drafter.checks.synthetic import (
    DENSE_TINY,
    DFLASH2_QWEN38_27B,
    DFLASH2_TINY,
    QWEN3_8B,
    V4_FLASH,
    V4_TINY,
    V41_FLASH,
    V41_TINY,
    SyntheticWeights,
)
from ..drafter.families.dense.logits import LogitSpec
from ..drafter.loading import backend_and_dtype
from ..drafter.runtime.runner import Runner, graph_keys
from ..exl3.interface import Backend
from ..exl3.selection import built_exllamav3

CARD_BATCH_SIZES = (1, 4)


@dataclass(frozen=True)
class Finding:
    backend: str
    family: str
    name: str
    passed: bool
    detail: str


def probe_weights(device: torch.device, *, meta: bool = False) -> list[Weights]:
    """One of each family, which between them use EXL3, DeepSeek's formats and W4A16."""
    v41, v4, dense, dflash2 = V41_TINY, V4_TINY, DENSE_TINY, DFLASH2_TINY
    if device.type == "cuda":  # real widths, since kernels are compiled for their sizes, but under 1 GB each
        small: dict[str, Any] = {"stages": 1, "vocab_size": 16384, "noise_token": 0}
        v41, v4 = (replace(config, experts=8, **small) for config in (V41_FLASH, V4_FLASH))
        dense = replace(QWEN3_8B, sliding_windows=(None,), **small)
        dflash2 = replace(DFLASH2_QWEN38_27B, sliding_windows=(2048,), **small)
    dflash2 = replace(dflash2, family="dflash2", logits=LogitSpec(multiplier=0.2, cap=20.0))  # as Muse's has
    return [
        *(SyntheticWeights(config, native=config is v4, meta=meta) for config in (v41, v4, dense)),
        SyntheticWeights(dflash2, native="w4a16", meta=meta),
    ]


def diagnose(
    drafters: Sequence[Weights], device: torch.device, dtype_name: str | None, choice: str = "auto"
) -> list[Finding]:
    """Checks the chosen back end. On CUDA, `auto` stands for each that it may pick."""
    on_cuda = device.type == "cuda"
    both = on_cuda and choice == "auto"
    chosen, dtype = backend_and_dtype(device, dtype_name, "triton" if both else choice)
    backends = filter(None, [chosen, built_exllamav3(device, dtype) if both else None])
    findings = []
    for backend, weights in product(backends, drafters):
        finding = partial(Finding, backend.name, weights.config.family)
        try:
            with torch.cuda.device(device if on_cuda else -1):
                for check in _checks(weights, backend, device, dtype):
                    findings.append(finding(*check))
        except (ValueError, OSError):
            raise
        except Exception as error:  # a kernel that can't compile or launch is a finding too
            findings.append(finding("running the kernels", False, f"{type(error).__name__}: {error}"))
    return findings


def _checks(
    weights: Weights, backend: Backend, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, bool, str]]:
    if device.type == "cuda" and backend.name == "triton":
        from ..exl3.backends.triton import check_decoders

        wrong = check_decoders(device)
        yield "PTX decoders, all 65,536 states", not wrong, ", ".join(wrong) or "same bits"
    drafter = Drafter(weights, backend, device, dtype, slots=1, pool_share=0)
    for check in compare_kernels(weights, drafter.probe.parts, drafter.probe.kv_format):
        yield check.name, check.passed, f"error {check.error:.1e}, limit {check.limit:.0e}"

    config = drafter.probe.config
    if device.type == "cuda":
        drafter.capture(CARD_BATCH_SIZES, depths=(config.block_size,), insert_rows=(8, 128), sampled=True)
        runner, name = drafter.probe.runner, "CUDA graphs against eager"
    else:
        block = (config.block_size,)
        keys = graph_keys((1, 2), block, block, (8,), True, config.first_draft_row)
        runner = Runner(
            drafter.probe.model, config, drafter.probe.storage, drafter.probe.last_position, keys, record
        )
        name = "recorded steps against eager"
    try:
        check_replay(runner, config)
    except SelfCheckError as error:
        yield name, False, str(error)
    else:
        yield name, True, f"same bits for {len(runner.graphs)} keys"

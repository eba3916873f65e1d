"""The checks behind `dspark doctor`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..drafter import Drafter, SelfCheckError
from ..drafter._arguments import activation_dtype
from ..drafter._checkpoint import Checkpoint
from ..drafter._recorder import record
from ..drafter._runner import Runner, graph_keys
from ..drafter._self_check import check_replay, compare_kernels
from ..drafter._synthetic import V41_FLASH, V41_TINY, SyntheticWeights
from ..drafter._weights import Weights
from ..exl3._interface import Backend
from ..exl3._select import select_backend

# Real widths on a card, since the kernels are compiled for their sizes, but under 1 GB of weights.
_CUDA_PROBE = replace(V41_FLASH, stages=1, experts=8, vocab_size=16384, noise_token=0)


@dataclass(frozen=True)
class Finding:
    backend: str
    name: str
    passed: bool
    detail: str


def diagnose(checkpoint: str | None, device: torch.device, dtype_name: str | None) -> list[Finding]:
    """Checks the back end that `auto` picks and, on CUDA, our Triton one in any case."""
    dtype = activation_dtype(dtype_name, device)
    on_cuda = device.type == "cuda"
    weights = Checkpoint(checkpoint) if checkpoint else SyntheticWeights(_CUDA_PROBE if on_cuda else V41_TINY)
    backends = [
        select_backend(device, dtype, choice) for choice in (("auto", "triton") if on_cuda else ("auto",))
    ]
    findings = []
    for name, backend in {backend.name: backend for backend in backends}.items():
        try:
            with torch.cuda.device(device if on_cuda else -1):
                for check in _checks(weights, backend, device, dtype):
                    findings.append(Finding(name, *check))
        except (ValueError, OSError):
            raise
        except Exception as error:  # a kernel that can't compile or launch is a finding too
            findings.append(Finding(name, "running the kernels", False, f"{type(error).__name__}: {error}"))
    return findings


def _checks(
    weights: Weights, backend: Backend, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, bool, str]]:
    if device.type == "cuda" and backend.name == "triton":
        from ..exl3._triton import check_decoders

        wrong = check_decoders(device)
        yield "PTX decoders, all 65,536 states", not wrong, ", ".join(wrong) or "same bits"
    drafter = Drafter(weights, backend, device, dtype, slots=1)
    for check in compare_kernels(weights, drafter._parts, drafter._kv_format):
        yield check.name, check.passed, f"error {check.error:.1e}, limit {check.limit:.0e}"

    config = weights.config
    if device.type == "cuda":
        drafter.capture(batch_sizes=(1, 4), depths=(config.block_size,), insert_rows=(8, 128), sampled=True)
        runner, name = drafter._runner, "CUDA graphs against eager"
    else:
        keys = graph_keys((1, 2), (config.block_size,), (config.block_size,), (8,), sampled=True)
        runner = Runner(drafter._model, config, drafter._ring, drafter._last_position, keys, record)
        name = "recorded steps against eager"
    try:
        check_replay(runner, drafter._ring, config)
    except SelfCheckError as error:
        yield name, False, str(error)
    else:
        yield name, True, f"same bits for {len(runner.graphs)} keys"

"""`dspark bench matmul` on a CPU, where the unit is a gated expert: the peer runs nothing smaller."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ....exl3.backends.native import NativeBackend
from ....exl3.backends.native.tiers import TIERS, find_tier
from ....exl3.interface import Expert
from ...progress import progress_bar
from ..clock import milliseconds
from . import peer
from .common import Call, Contender, Plan, compare, describe, seeded_input, seeded_matrix

_LIMIT = 10.0  # V4.1's SwiGLU clamp
_CALLS_PER_TURN = 3
_SETTLE_SECONDS = 0.03  # for the last contender's idle threads to stop spinning
_LEGEND = (
    "Times are medians of one thread's CPU time; '2 threads' is the wall-clock speed-up. "
    "Error is relative to the exact fp32 result. The native float32 kernel decodes weights exactly; the "
    "bfloat16 one multiplies integers. 'vs peer' sets avx2 against the faster of exllamav3's two avx2 tiers, "
    "and avx512 against the fastest of all its tiers."
)


def measure(plan: Plan) -> dict[str, Any]:
    notes = [_LEGEND]
    lacking = [f"native-{tier}" for tier in ("avx2", "avx512") if tier not in TIERS]
    try:
        print(
            "Loading exllamav3's CPU kernel; the first run compiles it, in a minute or two.", file=sys.stderr
        )
        peer_tiers = peer.available_tiers()
        lacking += [f"exllamav3-{tier}" for tier in peer.TIERS if tier not in peer_tiers]
    except peer.PeerUnavailable as reason:
        peer_tiers = []
        notes.append(f"exllamav3's CPU kernel was left out: {reason}.")
    if lacking:
        notes.append(f"This processor lacks the instructions for {', '.join(lacking)}.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores < 2:
        notes.append("Two threads were not timed: this process may use only one core.")

    results = []
    threads_before = torch.get_num_threads()
    try:
        with progress_bar("Timing", len(plan.rates) * len(plan.row_counts)) as advance:
            for bits in plan.rates:
                for case in _cases(plan, bits, peer_tiers, cores > 1):
                    results += case
                    advance(1)
    finally:
        torch.set_num_threads(threads_before)
    default = f"native-{find_tier().name}"
    for result in results:
        result["default"] = (result["kernel"], result["dtype"]) == (default, "bfloat16")
    notes.append(f"A drafter here uses {default}'s bfloat16 kernel, unless it is given --dtype float32.")
    return {"workload": f"A {plan.hidden}x{plan.inner} gated expert", "results": results, "notes": notes}


def _cases(plan: Plan, bits: int, peer_tiers: list[str], two_threads: bool) -> Iterator[list[dict[str, Any]]]:
    shapes = [(plan.hidden, plan.inner), (plan.hidden, plan.inner), (plan.inner, plan.hidden)]
    expert = Expert(*(seeded_matrix(*shape, bits, seed) for seed, shape in enumerate(shapes)))
    dense = [matrix.dequantize() for matrix in expert]
    copies = plan.copies(sum(matrix.nbytes for matrix in expert))
    dtypes = (torch.float32, torch.bfloat16)
    tiers = [tier for tier in TIERS if tier != "portable"] or ["portable"]
    contenders = [
        *(_native(expert, copies, tier, dtype) for tier in tiers for dtype in dtypes),
        *(_exllamav3(expert, copies, tier) for tier in peer_tiers),
        *(_torch(dense, plan, dtype) for dtype in dtypes),
    ]
    for rows in plan.row_counts:
        x = seeded_input(rows, plan.hidden)
        expected = _dense_expert(x, *dense)
        runners = [_Runner(contender.bind(x)) for contender in contenders]
        for runner in runners * plan.rounds:  # taking turns makes a drifting machine slow all alike
            runner.take_turn(two_threads)
        results: list[dict[str, Any]] = [
            describe(
                contender, bits, 3 * dense[0].numel(), median(runner.cpu), next(runner.calls)(), expected
            )
            | {"two_thread_speedup": runner.two_thread_speedup()}
            for contender, runner in zip(contenders, runners, strict=True)
        ]
        for result in results:
            if result["kernel"].startswith("native"):
                rival = "exllamav3-avx2" if result["kernel"] == "native-avx2" else "exllamav3"
                compare(result, [peer for peer in results if peer["kernel"].startswith(rival)])
        yield results


class _Runner:
    """One contender's calls on one input, and their milliseconds."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = cycle(calls)
        self.cpu: list[float] = []
        self.wall: list[float] = []
        self.two_thread_wall: list[float] = []

    def take_turn(self, two_threads: bool) -> None:
        if two_threads:  # first, because a one-thread call retires the peer's polling worker
            self.two_thread_wall += [wall for _, wall in self._time_calls(2)]
            time.sleep(_SETTLE_SECONDS)
        for cpu, wall in self._time_calls(1):
            self.cpu.append(cpu)
            self.wall.append(wall)

    def two_thread_speedup(self) -> float | None:
        return median(self.wall) / median(self.two_thread_wall) if self.two_thread_wall else None

    def _time_calls(self, threads: int) -> Iterator[tuple[float, float]]:
        torch.set_num_threads(threads)
        next(self.calls)()  # wakes the threads
        for call in islice(self.calls, _CALLS_PER_TURN):
            started = time.thread_time()
            wall = milliseconds(call, torch.device("cpu"))
            yield 1e3 * (time.thread_time() - started), wall


def _native(expert: Expert, copies: range, tier: str, dtype: torch.dtype) -> Contender:
    backend = NativeBackend(dtype, tier=tier)
    banks = [backend.expert_bank([], expert, _LIMIT) for _ in copies]

    def bind(x: Tensor) -> list[Call]:
        no_routing = (torch.empty(len(x), 0, dtype=torch.int64), torch.empty(len(x), 0))
        return [partial(bank, x.to(dtype), *no_routing) for bank in banks]

    return Contender(backend.name, str(dtype).removeprefix("torch."), bind)


def _exllamav3(expert: Expert, copies: range, tier: str) -> Contender:
    experts = peer.PeerExperts(tier, [expert] * len(copies), _LIMIT)
    return Contender(
        f"exllamav3-{tier}", "int8", lambda x: [experts.bind(x, copy) for copy in copies], peer.VERSION
    )


def _torch(dense: list[Tensor], plan: Plan, dtype: torch.dtype) -> Contender:
    copies = plan.copies(sum(weight.numel() for weight in dense) * dtype.itemsize)
    experts = [[weight.to(dtype, copy=copy > 0) for weight in dense] for copy in copies]

    def bind(x: Tensor) -> list[Call]:
        return [partial(_dense_expert, x.to(dtype), *weights) for weights in experts]

    return Contender("torch dense", str(dtype).removeprefix("torch."), bind)


def _dense_expert(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate).clamp(max=_LIMIT)) * linear(x, up).clamp(-_LIMIT, _LIMIT), down)

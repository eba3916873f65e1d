"""The measurements behind `dspark bench graphs`."""

import random
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ....drafter import Drafter
from ....drafter.checkpoint.reading import Checkpoint
from ....drafter.checkpoint.weights import Weights
from ....drafter.checks.recorder import record
from ....drafter.checks.synthetic import named_weights
from ....drafter.families.deepseek.model import DeepSeekModel
from ....drafter.families.recognition import build_model
from ....drafter.loading import backend_and_dtype
from ....drafter.model.layout import EXPERT_MATRICES, MARKOV_HEAD
from ....drafter.model.parts import WrappedParts
from ....drafter.runtime.buffers import Request, Rows
from ....drafter.runtime.runner import GraphKey, Runner
from ....drafter.runtime.storage import Storage, pages_of_window
from ....exl3.capture import capturer_for, uncaptured
from ....exl3.launch import Launch, intercept_launches
from ....fused.ops import OP_NAMES
from ....fused.types import CANDIDATES
from ....protocol.window import PAGE_ROWS
from ...machine import hardware_name, package_versions
from ...progress import progress_bar
from ..clock import milliseconds, read_bandwidth, take_turns

_NEAR, _FAR = 300, 300_000  # positions
_SHORT_CONTEXT, _LONG_CONTEXT = 128, 4096  # rows
_OP_COMPONENTS = {
    "attend": "attention",
    "attend_grouped": "attention",
    "absorb_queries": "attention linears",
    "expand_values": "attention linears",
    "enter_sublayer": "hyper-connections",
    "convolve": "convolutions",
    "select_drafts": "selector",
}


@dataclass(frozen=True)
class Workload:
    batch_sizes: Sequence[int]
    depths: Sequence[int] | None
    n_outs: Sequence[int] | None
    insert_rows: Sequence[int]
    window: int | None
    context: int
    seconds: float


@dataclass(frozen=True)
class _Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]


def open_weights(checkpoint: str | None, synthetic: str | None, **conventions: Any) -> Weights:
    if synthetic is None:
        return Checkpoint(checkpoint or "demo", **conventions)
    if checkpoint is not None:
        raise ValueError("give a checkpoint or --synthetic, not both")
    return named_weights(synthetic)


def benchmark(
    weights: Weights,
    device: torch.device,
    dtype_name: str | None,
    choice: str,
    cache_mib: int,
    workload: Workload,
) -> dict[str, Any]:
    backend, dtype = backend_and_dtype(device, dtype_name, choice)
    if backend.name == "reference":
        raise ValueError("the reference back end has no graphs to time")
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.inference_mode():
        bandwidth = read_bandwidth(device)  # before the weights arrive, so it adds nothing to peak memory
        slots = max(16, *workload.batch_sizes)
        drafter = Drafter(
            weights,
            backend,
            device,
            dtype,
            slots=slots,
            window=workload.window,
            markov_cache_mib=cache_mib,
            progress=True,
        )
        depths = workload.depths or [weights.config.block_size]
        drafts = [depth - weights.config.first_draft_row for depth in depths]
        n_outs = workload.n_outs or [max(count - fewer, 1) for count in drafts for fewer in (0, 1)]
        drafter.capture(workload.batch_sizes, depths, n_outs, workload.insert_rows)
        bench = Bench(drafter, workload.seconds, workload.context)
        keys = []
        with progress_bar("Timing", len(drafter.probe.runner.keys)) as advance:
            for key in drafter.probe.runner.keys:
                keys.append(bench.measure(key, bandwidth))
                advance(1)
        ratios = bench.ratios()
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "hardware": hardware_name(device),
        "versions": package_versions(),
        "device": str(device),
        "dtype": drafter.info.dtype,
        "backend": backend.name,
        "bandwidth_bytes_per_s": bandwidth,
        "context_rows": bench.context,
        "keys": keys,
        "ratios": ratios,
        "memory_bytes": drafter.memory_table(),
        "weight_bytes": weights.nbytes,
        "peak_rss_bytes": peak_rss,
        "cuda_reserved_bytes": torch.cuda.memory_reserved(device) if device.type == "cuda" else None,
    }


class Bench:
    """Every timed step gets a random context and fresh anchors, so routing varies as it does in service."""

    def __init__(self, drafter: Drafter, seconds: float, context: int) -> None:
        probe = self._probe = drafter.probe
        self._drafter, self._runner, self._seconds = drafter, probe.runner, seconds
        self._config, self._device = probe.config, probe.storage.ring.device
        self._rng, generator = random.Random(0), torch.Generator(self._device).manual_seed(0)
        self.context = min(context, self._config.window)
        self._longest = min(max(self.context, _LONG_CONTEXT), self._config.window)
        ring, pool, table = storage = probe.storage
        ring.normal_(generator=generator)
        self._table = None
        if table is not None:  # scattered pages, which slots share only if the pool is short
            entries = pages_of_window(self._longest)
            count = min(len(table) * entries, probe.pool.free)
            pages = torch.tensor(self._rng.sample([probe.pool.take() for _ in range(count)], count))
            for plane in pool:
                plane[: probe.pool.touched].normal_(generator=generator)
            own = torch.arange(len(table))[:, None] * entries + torch.arange(table.shape[1]) % entries
            self._table = pages[own % count].numpy()
            table.copy_(torch.from_numpy(self._table))
        if isinstance(probe.model, DeepSeekModel):  # its synthetic gains are what scatters the routing
            ring.mul_(probe.model.context_norm.gain[:, None, None])
        self._taps = torch.randn(
            self._runner.inputs.rows, self._config.tap_width, generator=torch.Generator()
        )

        self._calls: list[_Call] = []
        model = build_model(self._config, WrappedParts(probe.parts, self._noting), probe.kv_format)
        self._noting_runner = Runner(model, self._config, storage, probe.last_position, (), uncaptured)
        self._noting_runner.inputs, self._noting_runner.outputs = self._runner.inputs, self._runner.outputs

    def measure(self, key: GraphKey, bandwidth: float) -> dict[str, Any]:
        result = self.time_step(key) | self.break_down(key)
        return result | {
            "launches": len(record(partial(self._runner.run_eagerly, key)).work),
            "bandwidth_share": result["bytes_read"] / (result["replay_ms"]["p50"] / 1e3) / bandwidth,
        }

    def time_step(self, key: GraphKey) -> dict[str, Any]:
        eager, replay = partial(self._runner.run_eagerly, key), self._runner.graphs[key]
        times = take_turns([eager, replay], self._device, self._seconds, lambda _: self._fill(key))
        p50, p99 = np.percentile(times, [50, 99], axis=1).tolist()
        return {
            **key._asdict(),
            "samples": times.shape[1],
            "eager_ms": {"p50": p50[0], "p99": p99[0]},
            "replay_ms": {"p50": p50[1], "p99": p99[1]},
        }

    def break_down(self, key: GraphKey) -> dict[str, Any]:
        """Of a greedy step."""
        self._fill(key)
        self._calls.clear()
        self._noting_runner.run_eagerly(key)
        used = [len(call.args[1].unique()) for call in self._calls if call.name.endswith(".experts")]
        return {
            "experts_per_stage": float(np.mean(used)) if used else 0.0,
            "bytes_read": sum(self._bytes_read(call, key) for call in self._calls),
            "component_ms": self._component_times(),
        }

    def ratios(self) -> dict[str, float]:
        """Each from steps that take turns, at the longest depth and n_out."""
        drafts = [key for key in self._runner.keys if key.batch and not key.insert_rows]
        large = drafts[-1]
        small = large._replace(batch=drafts[0].batch)
        window, near = self._longest, min(self.context, _NEAR)
        # name: two cases of (key, last position, context rows)
        pairs = {f"position {_FAR:,} / position {_NEAR}": [(small, _FAR, near), (small, _NEAR, near)]}
        if large != small:
            sizes = f"batch {large.batch} / batch {small.batch}"
            pairs[sizes] = [(large, _FAR, self.context), (small, _FAR, self.context)]
        if self._config.window_is_adjustable and window > _SHORT_CONTEXT:
            lengths = f"{window:,} context rows / {_SHORT_CONTEXT}"
            pairs[lengths] = [(small, _FAR, window), (small, _FAR, _SHORT_CONTEXT)]
        cases = list(dict.fromkeys(case for pair in pairs.values() for case in pair))
        self._drafter.set_query_clamp(2 * _FAR)
        replays = [self._runner.graphs[key] for key, _, _ in cases]
        times = take_turns(replays, self._device, 8 * self._seconds, lambda index: self._fill(*cases[index]))
        median = dict(zip(cases, np.median(times, axis=1).tolist(), strict=True))
        ratios = {name: median[above] / median[below] for name, (above, below) in pairs.items()}
        if self._table is not None:
            ratios[f"pages / rings, batch {large.batch}"] = self._paging_cost(large)
        if self._device.type == "cpu":
            ratios[f"matmul kernels / batch-{small.batch} step"] = self._kernel_share(small)
        return ratios

    def _paging_cost(self, key: GraphKey) -> float:
        """Against the same step with a ring for every layer."""
        probe, (ring, pool, _) = self._probe, self._probe.storage
        rings = ring.new_empty(self._config.stages, key.batch + 1, self.context, ring.shape[3])
        rings.normal_(generator=torch.Generator(self._device).manual_seed(0))
        storage, capturer = Storage(rings, pool, None), capturer_for(self._device)
        runners = (
            self._runner,
            Runner(probe.model, self._config, storage, probe.last_position, [key], capturer),
        )
        replays = [runner.graphs[key] for runner in runners]
        times = take_turns(
            replays, self._device, 8 * self._seconds, lambda index: self._fill(key, runner=runners[index])
        )
        paged, ringed = np.median(times, axis=1).tolist()
        return paged / ringed

    def _fill(
        self, key: GraphKey, last: int = _NEAR, context: int | None = None, runner: Runner | None = None
    ) -> None:
        runner = runner or self._runner
        slots, count, context = runner.storage.scratch_slot, key.insert_rows, context or self.context
        last = max(last, context - 1)
        start = last + 1 - context
        top_k = CANDIDATES if key.sampled else 1
        requests = [
            Request(slot, start, last, self._rng.randrange(self._config.vocab_size), slot, top_k)
            for slot in self._rng.sample(range(slots), key.batch)
        ]
        rows = Rows(
            [i % slots for i in range(count)], [i // slots for i in range(count)], [self._taps[:count]]
        )
        if self._table is not None:
            entries = np.array(rows.positions, int) // PAGE_ROWS % self._table.shape[1]
            rows = rows._replace(
                owners=rows.slots, pages=self._table[np.array(rows.slots, int), entries].tolist()
            )
        runner.inputs.fill(key.batch, requests, rows)

    def _noting(self, name: str, function: Callable[..., Any], _: Any) -> Callable[..., Any]:
        def noted(*args: Any) -> Any:
            self._calls.append(_Call(name, function, args))
            return function(*args)

        return noted

    def _component_times(self) -> dict[str, float]:
        """Each component's calls from one step, captured and replayed by themselves."""
        groups: dict[str, list[_Call]] = defaultdict(list)
        for call in self._calls:
            is_part = call.name in self._probe.parts.built
            groups[
                self._probe.weights.layout.component_of(call.name)
                if is_part
                else _OP_COMPONENTS.get(call.name, "small ops")
            ].append(call)

        def run(calls: list[_Call]) -> None:
            for call in calls:
                call.function(*call.args)

        capture = capturer_for(self._device)
        times = take_turns(
            [capture(partial(run, calls)) for calls in groups.values()], self._device, self._seconds / 4
        )
        return dict(zip(groups, np.median(times, axis=1).tolist(), strict=True))

    def _bytes_read(self, call: _Call, key: GraphKey) -> int:
        """Weights and windows, each counted once a call. A screened Markov head counts as its sketch."""
        config, weights, parts = self._config, self._probe.weights, self._probe.parts.built
        if call.name.endswith(".experts"):
            routed, shared, _ = weights.layout.banks[call.name.removesuffix(".experts")]
            used = [shared, *(routed[index] for index in call.args[1].unique().tolist())]
            return sum(
                weights.matrix_outline(f"{each}.{part}").nbytes for each in used for part in EXPERT_MATRICES
            )
        if call.name == MARKOV_HEAD:
            whole = config.draft_vocab_size * config.markov_rank * torch.bfloat16.itemsize
            sketch = getattr(parts[call.name], "_sketch", None)
            return key.n_out * (sum(tensor.nbytes for tensor in sketch) if sketch else whole)
        if call.name in ("attend", "attend_grouped"):
            rows = min(self.context, getattr(call.args[2], "sliding_window", None) or self.context)
            return key.batch * rows * config.ring_width * self._probe.storage.ring.itemsize
        if call.name in ("absorb_queries", "expand_values"):
            up, key_size = call.args[1:3]
            return (up[:, :key_size] if call.name == "absorb_queries" else up[:, key_size:]).nbytes
        if call.name == "enter_sublayer":
            return call.args[2].fn.nbytes
        return parts[call.name].nbytes if call.name in parts else 0

    def _kernel_share(self, key: GraphKey) -> float:
        """Timed inside whole steps, so the rest includes Python and every other op."""
        in_kernels: list[float] = []

        def timed(launch: Launch) -> None:
            spent = milliseconds(launch.run, self._device)
            if launch.name not in OP_NAMES:
                in_kernels.append(spent)

        with intercept_launches(timed):
            steps = take_turns(
                [self._runner.graphs[key]], self._device, 3 * self._seconds, lambda _: self._fill(key)
            )
        return sum(in_kernels) / float(steps.sum())

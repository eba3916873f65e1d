"""What `dspark bench kernels` counts, against sums by hand and against the emulator's own loads."""

from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

from dspark.drafter import Drafter
from dspark.drafter.checks.recorder import record
from dspark.drafter.checks.synthetic import DENSE_TINY, V41_TINY, SyntheticWeights, named_weights
from dspark.drafter.runtime.buffers import Request, Rows
from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.formats import DenseMatrix
from dspark.exl3.launch import intercept_launches, launch_triton
from dspark.tools.bench.full_size import count, decode_round, outline_drafter, record_step, round_traffic
from dspark.tools.bench.traffic import count_traffic
from dspark.tools.compile import compile_launches, distinct_launches
from support import ptx_emulator
from support.commands import run


def traffic_of(step):
    first, second = (record(step, run_launches=False) for _ in range(2))
    return count_traffic(first, second, batch=1, top_k=0), first.launches


@pytest.mark.parametrize("rows", [5, 300])
def test_a_product_loads_its_weights_for_each_group_of_rows_and_its_input_for_each_run_of_outputs(rows):
    weight, x = (torch.empty(size, 4096, dtype=torch.bfloat16, device="meta") for size in (8192, rows))
    linear = TritonBackend("meta", torch.bfloat16).linear([DenseMatrix(weight)])
    traffic, [launch] = traffic_of(lambda: linear(x))
    runs = 8192 // launch.kwargs["WIDTH"]
    assert traffic.total.read == pytest.approx(weight.nbytes + x.nbytes, rel=1e-4)
    assert traffic.total.loaded == pytest.approx(
        launch.grid[0] // runs * weight.nbytes + runs * x.nbytes, rel=1e-4
    )
    assert not traffic.guessed


def test_a_kernel_with_no_rule_counts_its_inputs_whole_and_is_named():
    @triton.jit
    def novel(lookup, fresh):
        pass

    lookup = torch.empty(1 << 20, device="meta")
    traffic, _ = traffic_of(lambda: launch_triton(novel, (3,), lookup, torch.empty_like(lookup)))
    assert (traffic.total.read, traffic.guessed) == (lookup.nbytes, {"novel(lookup)"})


@pytest.mark.parametrize(
    ("batch_sizes", "graphs", "is_eager"), [([4], 4, False), ([16], 1, False), ([], 0, True)]
)
def test_a_full_steps_graphs_are_counted_by_taking_it(batch_sizes, graphs, is_eager):
    drafter = outline_drafter(named_weights("tiny-dense", meta=True))
    if batch_sizes:
        drafter.capture(batch_sizes, sampled=True)
    for step in count(drafter, [1])["full_step"].values():
        assert (step["requests"], step["draft_graphs"], step["eager_launches"] > 0) == (16, graphs, is_eager)


@pytest.mark.parametrize(("name", "batch"), [("v41", 1), ("qwen3-8b-native", 16)])
def test_a_full_size_round_is_counted_by_rule_and_stays_small(name, batch):
    drafter = outline_drafter(named_weights(name, meta=True))
    drafter.capture(sampled=True)
    counts = count(drafter, [batch])
    [each], resident = counts["rounds"], counts["memory_bytes"]
    assert counts["guessed"] == []
    assert resident["head"] < each["greedy"]["bytes_read"] < each["greedy"]["bytes_loaded"] <= 12e9
    assert each["sampled_over_greedy"] <= 1.05
    assert [step["draft_graphs"] for step in counts["full_step"].values()] == [1, 1]
    assert counts["host_memory_bytes"]["embedding"] > 1e9 > resident["embedding"]


@pytest.mark.slow
def test_the_command_says_what_it_assumes():
    output = run("bench", "kernels", "--synthetic", "tiny", "--batch-sizes", "1").stdout
    assert all(text in output for text in ("MB loaded", "survive the Markov screen", "choose their experts"))


@pytest.mark.slow
def test_a_real_launch_finds_what_was_compiled_in_parallel(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    drafter = outline_drafter(named_weights("tiny-dense", meta=True))
    launches = distinct_launches(record_step(drafter, decode_round(drafter)).launches)[:2]
    assert [each.name for each in compile_launches(launches, 86)] == [each.name for each in launches]
    cubins = set(tmp_path.glob("*/*.cubin"))
    card = SimpleNamespace(
        get_current_device=lambda: "stand-in",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 86, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    for launch in launches:
        assert launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.kwargs).asm["cubin"]
    assert len(cubins) == 2
    assert set(tmp_path.glob("*/*.cubin")) == cubins


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "native", "batch"),
    [
        (replace(V41_TINY, stages=1), False, 2),
        (replace(DENSE_TINY, stages=1, sliding_windows=(None,)), True, 8),
    ],
    ids=["v41", "dense"],
)
def test_the_count_is_what_the_compiled_programs_load(monkeypatch, config, native, batch):
    """The emulator notes the distinct bytes that each program loads from global memory."""
    seen, loaded, block = [], Counter(), ptx_emulator._Block
    run_program, load = block.run, block._load

    def noting_load(self, space, operand, size, active):
        if space == "global":
            seen.extend(
                data.ctypes.data + at.ravel() for _, data, at in self._access(space, operand, size, active)
            )
        return load(self, space, operand, size, active)

    def emulate(launch):
        def noting_run(self, *args):
            seen.clear()
            # The dense kernels pack undefined registers, for lanes that they never store.
            self.registers = defaultdict(lambda: np.zeros(self.threads, np.uint64), self.registers)
            run_program(self, *args)
            loaded[launch.name] += len(np.unique(np.concatenate(seen))) if seen else 0

        monkeypatch.setattr(block, "run", noting_run)
        ptx_emulator.emulate(launch)

    monkeypatch.setattr(block, "_load", noting_load)
    device, dtype = torch.device("cpu"), torch.bfloat16
    weights = SyntheticWeights(config, native=native, scatter_routing=True)
    drafter = Drafter(weights, TritonBackend(device, dtype), device, dtype)
    ring, pool, table = drafter.probe.storage
    for cells in (ring, pool):
        cells.normal_(generator=torch.Generator().manual_seed(0))
    if table is not None:
        table[:] = torch.arange(table.shape[1])
    key = decode_round(drafter, batch)
    drafter._runner.inputs.fill(batch, [Request(slot, 0, 99, slot) for slot in range(batch)], Rows())
    with intercept_launches(emulate):
        drafter._runner.run_eagerly(key)
    traffic = round_traffic(drafter, key)
    print({name: (size, round(traffic.by_kernel[name].loaded)) for name, size in loaded.items()})
    assert traffic.total.loaded == pytest.approx(loaded.total(), rel=0.1)
    for name in loaded:
        if "product" in name:
            assert traffic.by_kernel[name].loaded == pytest.approx(loaded[name], rel=0.1), name

"""The dense family's Triton kernels: starts `interpreted_dense`, and checks what they ask of a card."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from dspark.drafter import Drafter
from dspark.drafter.checks.recorder import record
from dspark.drafter.checks.synthetic import QWEN3_8B, SyntheticWeights
from dspark.drafter.families.dense.logits import LogitSpec
from dspark.drafter.families.dense.mlp import MlpSpec
from dspark.drafter.families.dense.norms import NormSpec
from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.launch import intercept_launches
from dspark.fused.triton import TRITON_OPS
from dspark.fused.types import Listing
from dspark.tools.compile import SHARED_MEMORY_LIMITS, compile_launch, distinct_launches
from support.dense_cases import DenseInputs, Heads, per_row
from support.interpreter import on_each_device, run_kernel_tests

INTERPRETED_DENSE = Path(__file__).with_name("interpreted_dense.py")
META = torch.device("meta")
MODELS = {
    "4b": replace(QWEN3_8B, hidden_size=2560, mlp_size=9728),
    "8b": QWEN3_8B,
    "14b": replace(QWEN3_8B, hidden_size=5120, mlp_size=17408, heads=40),
    "wide": replace(QWEN3_8B, hidden_size=6144, heads=64, block_size=16, vocab_size=154880),
}


@on_each_device
def test_each_op_alone(kernel_device):
    run_kernel_tests(INTERPRETED_DENSE, device=kernel_device)


@pytest.mark.slow
def test_the_compiled_kernels_in_the_emulator():
    run_kernel_tests(INTERPRETED_DENSE, device="ptx", options=("-k", "not float32"), timeout=3600)


def attention_launches(heads, depth=7, batch=1, window=4096, dtype=torch.bfloat16, **mask):
    arguments = DenseInputs(heads, META, dtype).attention(depth, [(0, 3)] * batch, window, **mask)
    with intercept_launches((launches := []).append):
        TRITON_OPS.attend_grouped(*arguments)
    return launches


def test_no_batch_window_or_mask_needs_a_kernel_of_its_own():
    launches = []
    for settings in [{}, {"depth": 5, "batch": 16}, {"window": 1}, per_row(63, causal=True)]:
        launches += attention_launches(Heads(8, 4, 128), **settings)
    assert len(distinct_launches(launches)) == 2


def test_one_request_fills_an_rtx_3090_and_a_larger_window_adds_nothing():
    default, huge = (attention_launches(Heads(8, 4, 128), window=window)[0] for window in (4096, 1 << 20))
    assert default.grid == huge.grid
    assert 82 < torch.Size(default.grid).numel() <= 2 * 82
    assert [scratch.shape for scratch in default.args[2:5]] == [scratch.shape for scratch in huge.args[2:5]]


def test_a_large_batch_writes_a_fifth_of_the_partial_sums_and_still_fills_the_card():
    one, seven, eight = (attention_launches(Heads(8, 4, 128), batch=batch)[0] for batch in (1, 7, 8))
    assert [launch.args[4].shape[1] for launch in (one, seven, eight)] == [20, 20, 4]
    assert torch.Size(eight.grid).numel() > 3 * 82


def round_launches(config, dtype):
    """Those of the fused ops, in every default graph."""
    drafter = Drafter(SyntheticWeights(config, meta=True), TritonBackend(META, dtype), META, dtype)
    drafter.capture(sampled=True)
    runner = drafter._runner
    rounds = [record(partial(runner.run_eagerly, key), run_launches=False) for key in runner.keys]
    launches = (launch for recording in rounds for launch in recording.launches)
    return distinct_launches(launch for launch in launches if ".fused." in launch.kernel.fn.__module__)


def compile_all(launches, architecture):
    kernels = [compile_launch(launch, architecture) for launch in launches]
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMITS[86], kernel.name
        assert not re.search(r"TF32|MUFU\.(SIN|COS)|\b(ATOM[GS]?|REDG?)\.", kernel.sass), kernel.name
    return kernels


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("model", MODELS)
def test_the_serving_kernels_use_tensor_cores_wide_loads_and_no_local_memory(model, architecture):
    kernels = compile_all(round_launches(MODELS[model], torch.bfloat16), architecture)
    assert [kernel.name for kernel in kernels if kernel.local_bytes] == []
    counts = Counter(kernel.name for kernel in kernels)
    assert [counts[f"{name}_kernel"] for name in ("embed_block", "add_and_norm", "swiglu")] == [1, 3, 1]
    attention = [kernel for kernel in kernels if kernel.name == "attend_spans_kernel"]
    assert attention
    for kernel in attention:
        assert re.search("HG?MMA", kernel.sass)
        rows, page_numbers = "LDGSTS.E.BYPASS.128", "LDGSTS.E"
        assert set(re.findall(r"LDGSTS\S*", kernel.sass)) == {rows, page_numbers}
        assert kernel.shared_bytes <= 49 * 1024  # two programs share an SM
        assert kernel.registers * kernel.warps <= 1024


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("mlp", [MlpSpec("gelu_pytorch_tanh"), MlpSpec("swigluoai", 1.702, 7.0)], ids=str)
def test_gemma_4s_norms_and_cap_and_other_activations_use_no_local_memory(mlp):
    scales = {"norms": NormSpec(sandwich=True), "logits": LogitSpec(embedding_scale=62.0, cap=30.0)}
    launches = round_launches(
        replace(QWEN3_8B, hidden_size=3840, mlp_size=15360, mlp=mlp, **scales), torch.bfloat16
    )
    names = {f"{name}_kernel" for name in ("embed_block", "add_and_norm", "swiglu", "scale_logits")}
    kernels = compile_all([launch for launch in launches if launch.name in names], 86)
    assert {kernel.name for kernel in kernels} == names
    assert not any(kernel.local_bytes for kernel in kernels)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
def test_the_float32_kernels_fit(architecture):
    kernels = compile_all(round_launches(QWEN3_8B, torch.float32), architecture)
    assert "attend_spans_kernel" in {kernel.name for kernel in kernels}


# The published drafters' heads, and their blocks. Masks need no kernel of their own.
PUBLISHED_HEADS = {
    "dflash-and-muse": (Heads(8, 4, 128), 16),
    "gpt-oss": (Heads(8, 8, 64), 8),
    "nemotron": (Heads(2, 16, 128, "sinks"), 8),
    "lfm2": (Heads(8, 4, 64, "interleaved"), 9),
    "gemma4": (Heads(1, 16, 512, "gemma"), 7),
    "kimi-k3": (Heads(1, 64, 512, "latent"), 7),
}


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED_HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def test_each_familys_attention_fits_and_in_bfloat16_uses_tensor_cores_and_no_local_memory(family, dtype):
    heads, depth = PUBLISHED_HEADS[family]
    inputs = DenseInputs(heads, META, dtype)
    arguments = _, kv, layer, ring, _, positions = inputs.attention(depth, [(0, 3)], 4096)
    with intercept_launches((launches := []).append):
        TRITON_OPS.store_keys_and_values(kv, layer, ring, positions, positions)
        pool, table = inputs.ring(999, 16, layer), torch.empty(17, 257, dtype=torch.int32, device=META)
        TRITON_OPS.store_keys_and_values(kv, layer, pool, positions, positions, Listing(table, positions))
        TRITON_OPS.attend_grouped(*arguments[:3], pool, *arguments[4:], table)
        mixed = TRITON_OPS.attend_grouped(*arguments)
        if heads.form == "latent":
            up = inputs.normal(64, 256, 512, dtype=torch.bfloat16)
            TRITON_OPS.absorb_queries(inputs.normal(depth, 64 * 192), up, 128, 1.0, dtype)
            TRITON_OPS.expand_values(mixed, up, 128)
    kernels = compile_all(distinct_launches(launches), 86)
    if dtype == torch.float32:  # `compile_all` has checked shared memory
        return
    assert [kernel.name for kernel in kernels if kernel.local_bytes] == []
    products = [kernel for kernel in kernels if kernel.name.startswith(("attend", "multiply"))]
    assert products
    assert all("HMMA" in kernel.sass for kernel in products)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("heads", "depth"),
    [(Heads(2, 8, 256), 8), (Heads(4, 4, 80), 7), (Heads(3, 3, 64), 16), (Heads(32, 1, 96), 1)],
)
def test_other_heads_compile_without_spills(heads, depth, dtype):
    kernels = compile_all(attention_launches(heads, depth, dtype=dtype), 86)
    assert [kernel.local_bytes for kernel in kernels] == [0, 0]

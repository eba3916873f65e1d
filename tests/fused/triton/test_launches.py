"""What the launchers ask of a card, seen from meta tensors."""

import inspect
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.launch import intercept_launches
from dspark.fused.ops import OP_NAMES, REFERENCE_OPS
from dspark.fused.triton import TRITON_OPS
from dspark.tools.compile import SHARED_MEMORY_LIMITS, compile_launch, distinct_launches
from support.fused_cases import AWKWARD, GOLDEN, SMALL, V41, Inputs, run_every_op, run_markov, run_sampled
from support.products import random_expert

META = torch.device("meta")


def markov_head(inputs, **changes):
    return TRITON_OPS.markov_head(replace(inputs.markov_weights(), **changes), None, META, inputs.dtype)


def bank_of(experts):
    return TritonBackend(META, torch.bfloat16).expert_bank([random_expert()] * experts, random_expert(), 10.0)


def launches_of(function, *args, **kwargs):
    launches = []
    with intercept_launches(launches.append):
        function(*args, **kwargs)
    return launches


@pytest.fixture(scope="module")
def full_size():
    inputs = Inputs(V41, META, torch.bfloat16)
    return inputs, markov_head(inputs)


@pytest.mark.parametrize("name", OP_NAMES)
def test_signatures_are_the_references(name):
    assert getattr(TRITON_OPS, name) is not getattr(REFERENCE_OPS, name)
    assert inspect.signature(getattr(TRITON_OPS, name)) == inspect.signature(getattr(REFERENCE_OPS, name))


def test_each_kernel_runs_once_an_op_and_the_markov_ones_once_a_position(full_size):
    counts = Counter(launch.name for launch in launches_of(run_every_op, TRITON_OPS, *full_size, n_out=4))
    assert (counts.pop("screen_kernel"), counts.pop("scan_kernel")) == (4, 4)
    assert list(counts.values()) == [1] * 11


def test_a_sampled_position_adds_only_the_draw(full_size):
    inputs, head = full_size
    launches = launches_of(run_sampled, head, *inputs.markov_call(3, 4))
    position = ["screen_kernel", "scan_kernel", "draw_kernel"]
    assert [launch.name for launch in launches] == [*position * 4, "finish_drafts_kernel"]
    launches += launches_of(run_sampled, head, *inputs.markov_call(16, 1))
    assert len(distinct_launches(launches)) == 4


def test_a_small_markov_projection_is_not_screened():
    inputs = Inputs(SMALL, META, torch.bfloat16)
    assert len(launches_of(run_markov, markov_head(inputs), *inputs.markov_call(1, 5))) == 6


def test_no_batch_depth_or_n_out_needs_a_kernel_of_its_own(full_size):
    launches = []
    for batch, depth, n_out in [(1, 1, 1), (1, 5, 5), (3, 4, 2), (16, 16, 16), (64, 5, 4)]:
        launches += launches_of(run_every_op, TRITON_OPS, *full_size, batch=batch, depth=depth, n_out=n_out)
    assert set(Counter(launch.name for launch in distinct_launches(launches)).values()) == {1}


def test_the_markov_head_counts_its_bytes(full_size):
    inputs, head = full_size
    matrix, sketch = 129280 * 256 * 2, 129280 * (128 + 8)
    assert (head.nbytes, head.cache_nbytes) == (2 * matrix + sketch + 4 * (5120 + 256 + 1), 0)
    cached = markov_head(inputs, cached_tokens=range(100))
    assert (cached.nbytes, cached.cache_nbytes) == (head.nbytes, 129280 * (100 * 2 + 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: TRITON_OPS.prescale_taps(i.normal(4, 256)[:, :128]), "contiguous `taps`"),
        (lambda i: TRITON_OPS.rms_norm(i.normal(4, 128), i.norm(64), i.dtype), "`gain` must have shape"),
        (lambda i: TRITON_OPS.route(i.normal(4, 8), i.normal(8), 9, 1.5), "9 of 8 experts"),
        (
            lambda i: TRITON_OPS.route(i.normal(4, 8), i.normal(8), 2, 1, bank_of(7), i.normal(4, 128)),
            "for 7 experts",
        ),
        (lambda i: TRITON_OPS.close_block(i.streams(5), i.normal(5, 128), i.norm(128), 5, 6), "keep 6 rows"),
        (lambda i: markov_head(i, cached_tokens=[512]), "tokens from 0 to 511"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        launches_of(call, Inputs(GOLDEN, META, torch.bfloat16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 1025}, "windows of up to 1024"),
        ({"copies": 9}, "up to 8 stream copies"),
        ({"head_size": 96}, "'v4' cannot hold heads of 96"),
    ],
)
def test_sizes_that_the_kernels_cannot_take_are_refused(changes, message):
    inputs = Inputs(replace(GOLDEN, **changes), META, torch.bfloat16)
    with pytest.raises(ValueError, match=message):
        launches_of(run_every_op, TRITON_OPS, inputs, markov_head(inputs))


def compile_all(sizes, dtype, architecture):
    inputs, launches = Inputs(sizes, META, dtype), []
    for kv_format, cached_tokens in [("v4", ()), ("v41", [0]), ("none", ())]:
        head = markov_head(inputs, cached_tokens=cached_tokens)
        launches += launches_of(run_every_op, TRITON_OPS, inputs, head, kv_format=kv_format)
    launches += launches_of(run_sampled, head, *inputs.markov_call(1, 1))
    launches += launches_of(head.bias, inputs.indices([0]))
    kernels = [compile_launch(launch, architecture) for launch in distinct_launches(launches)]
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMITS[architecture], kernel.name
        assert not re.search(r"TF32|MUFU\.(SIN|COS)|\b(ATOM[GS]?|REDG?)\.", kernel.sass), kernel.name
    return kernels


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
def test_the_serving_kernels_use_tensor_cores_and_no_local_memory(architecture):
    kernels = compile_all(V41, torch.bfloat16, architecture)
    assert [kernel.name for kernel in kernels if kernel.local_bytes] == []
    on_tensor_cores = {kernel.name for kernel in kernels if re.search(r"[HI]G?MMA", kernel.sass)}
    assert on_tensor_cores == {
        f"{name}_kernel" for name in ("join_streams", "attend", "screen", "scan", "bias")
    }
    if architecture == 86:  # their 128 programs run in one wave only if two share an SM
        for kernel in kernels:
            if kernel.name in ("screen_kernel", "scan_kernel"):
                assert kernel.shared_bytes <= 49 * 1024
                assert kernel.registers * kernel.warps <= 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "dtype", "architecture"),
    [
        pytest.param(V41, torch.float32, 86, id="v41-float32-86"),
        pytest.param(V41, torch.float32, 90, id="v41-float32-90"),
        pytest.param(SMALL, torch.bfloat16, 86, id="small-bfloat16-86"),
        pytest.param(AWKWARD, torch.bfloat16, 86, id="awkward-bfloat16-86"),
        pytest.param(replace(GOLDEN, window=1024, copies=8), torch.bfloat16, 86, id="limits-bfloat16-86"),
    ],
)
def test_other_sizes_and_dtypes_compile(sizes, dtype, architecture):
    assert len(compile_all(sizes, dtype, architecture)) > 13

"""Every launch configuration that the tuner may pick: it compiles, and it leaves a row's bits alone."""

import pytest
import torch

pytest.importorskip("triton")

from dspark.drafter.checks.synthetic import named_weights
from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.backends.triton.plans import row_class, watching_plans
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.launch import intercept_launches
from dspark.tools.bench.full_size import decode_round, outline_drafter, round_traffic
from dspark.tools.compile import SHARED_MEMORY_LIMITS, compile_launch, distinct_launches
from support.matrices import SCALED
from support.products import EXACT, random_choices, random_expert, worst_row_error
from support.ptx_emulator import emulate

ROWS = (5, 12, 20, 40, 56, 80, 96, 112, 128, 224)  # every row class, and every size of a wide tile
PLAIN_OUTPUTS = (128, 1024, 4096, 65536)  # every default width
CODES = ["w4a16", "w4a16-asym-32", "w8a16-asym-64", "fp8-block", "nvfp4"]
PACKED = ["mul1 2", "mul1 4", "mul1 5", "mul1 6", "mul1 8", "mcg 4", "fp4", *CODES]
BANKS = ["exl3 experts", "fp4 experts"]


def build(backend, name, inputs, outputs):
    if name == "exl3 experts":
        return backend.expert_bank([random_expert(bits=2) for _ in range(2)], random_expert(bits=5), 10.0)
    if name == "fp4 experts":
        return backend.expert_bank([random_expert("fp4") for _ in range(2)], random_expert("fp8"), 10.0)
    codebook, _, bits = name.partition(" ")
    if bits:
        return backend.linear([random_matrix("exl3", inputs, outputs, bits=int(bits), codebook=codebook)])
    return backend.linear(
        [random_matrix(**SCALED.get(name, {"format": name}), in_features=inputs, out_features=outputs)]
    )


def arguments(name, rows, inputs, device="cpu"):
    choices = random_choices(rows, 2, 1) if name in BANKS else ()
    x = torch.randn(rows, 128 if choices else inputs).bfloat16()
    return [tensor.to(device) for tensor in (x, *choices)]


def plans_of(product, args):
    with watching_plans() as asked, intercept_launches(lambda launch: None):
        product(*args)
    [(plans, _)] = asked
    return plans


def every_candidate(name, dtype=torch.bfloat16):
    """(rows, plan) for matrices of every size, and the launches that they lead to."""
    found, launches = [], []
    for outputs in PLAIN_OUTPUTS if name in ("dense", "fp8") else [128]:
        product = build(TritonBackend("meta", dtype), name, 128, outputs)
        for rows in ROWS:
            x, *choices = arguments(name, rows, 128, "meta")
            plans = plans_of(product, (x, *choices))
            for plan in plans.candidates[row_class(rows)]:
                plans.chosen[row_class(rows)] = plan
                found.append((rows, plan))
                with intercept_launches(launches.append):
                    product(x.to(dtype), *choices)
    return found, distinct_launches(launches)


def assert_same_bits(name, cases, device="cpu", dtype=torch.bfloat16):
    """Under each (rows, plan), the last rows get what they get in a batch of their own by default."""
    inputs = 1024 if " " in name else 688  # split in two; or passes of unequal length, the last with a mask

    def built(backend):
        torch.manual_seed(0)
        return build(backend, name, inputs, 40)

    product = built(TritonBackend(device, dtype))
    x, *choices = arguments(name, max(rows for rows, _ in cases), inputs, device)
    args = (x.to(dtype), *choices)
    plans, run = plans_of(product, args), emulate if device == "cpu" else lambda launch: launch.run()
    with intercept_launches(run):
        expected = product(*(tensor[-5:] for tensor in args))
        assert worst_row_error(expected, built(EXACT)(*(tensor[-5:].cpu() for tensor in args))) < 2e-3
        for rows, plan in cases:
            plans.chosen[row_class(rows)] = plan
            assert torch.equal(product(*(tensor[-rows:] for tensor in args))[-5:], expected), (rows, plan)


def test_a_wide_tile_gives_a_narrow_ones_bits():
    plans = plans_of(
        build(TritonBackend("meta", torch.bfloat16), "dense", 128, 4096), arguments("dense", 40, 128, "meta")
    )
    assert plans.chosen[64].wide
    assert_same_bits("dense", [(40, plans.chosen[64])])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ["dense", "fp8", *PACKED, *BANKS]),
        *((name, torch.float32) for name in ["dense", "mul1 4", "w4a16"]),
    ],
    ids=str,
)
def test_every_candidate_gives_the_same_bits(name, dtype, device):
    cases = {}
    for rows, plan in every_candidate(name, dtype)[0]:  # only a wide tile's code depends on the rows
        cases.setdefault((plan, plan.wide and rows), (rows, plan))
    assert_same_bits(name, list(cases.values()), device, dtype)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_LIMITS)
@pytest.mark.parametrize("name", ["dense", "fp8", *PACKED, *BANKS])
def test_every_candidate_compiles_within_a_3090s_shared_memory_and_without_spills(name, architecture):
    launches = every_candidate(name)[1]
    for launch in launches:
        kernel = compile_launch(launch, architecture)
        assert (kernel.local_bytes, kernel.shared_bytes <= SHARED_MEMORY_LIMITS[86]) == (0, True), (
            launch.kwargs
        )
        assert "wgmma" not in kernel.ptx  # which only some tiles would get, and might round differently


def test_a_bf16_dense_drafter_loads_its_weights_and_inputs_few_times_at_batch_16():
    drafter = outline_drafter(named_weights("qwen3-8b-native", meta=True))
    traffic = round_traffic(drafter, decode_round(drafter, 16))
    assert not traffic.guessed
    assert 3.4e9 < traffic.total.loaded <= 12e9

"""The Triton back end: its kernels' results, and what it launches and refuses."""

from pathlib import Path

import pytest
import torch

from dspark.exl3.formats.random import random_matrix
from dspark.exl3.formats.trellis import rates
from dspark.exl3.interface import Expert
from dspark.exl3.launch import intercept_launches
from support.interpreter import on_each_device, run_kernel_tests
from support.matrices import SCALED, make_matrix
from support.products import EXACT, random_choices, random_expert, reserved_share, worst_row_error

pytest.importorskip("triton")

from dspark.exl3.backends.triton import TritonBackend, repacking
from dspark.exl3.backends.triton import trellis as trellis_kernels
from dspark.tools.bench.sass.loops import decoding_loops
from dspark.tools.compile import SHARED_MEMORY_LIMITS, compile_launch, distinct_launches
from support.ptx_emulator import emulate

INTERPRETED_TRITON = Path(__file__).with_name("interpreted_triton.py")
META = TritonBackend("meta", torch.bfloat16)


def rows_of(rows, width, dtype=torch.bfloat16):
    return torch.empty(rows, width, dtype=dtype, device="meta")


def launches_of(product, *inputs):
    launches = []
    with intercept_launches(launches.append):
        product(*(tensor.to("meta") for tensor in inputs))
    return launches


def bank_launches(rows, backend=META, format="exl3", shared="exl3"):
    bank = backend.expert_bank([random_expert(format, bits=2)] * 4, random_expert(shared, bits=5), 10.0)
    return launches_of(bank, rows_of(rows, 128), *random_choices(rows, 4, 3))


@on_each_device
def test_kernels(kernel_device):
    run_kernel_tests(INTERPRETED_TRITON, device=kernel_device)


@pytest.mark.slow
@on_each_device
def test_kernels_of_the_other_formats(kernel_device):
    run_kernel_tests(INTERPRETED_TRITON, device=kernel_device, options=("-m", "slow"))


@pytest.mark.slow
def test_kernels_as_compiled():
    run_kernel_tests(INTERPRETED_TRITON, device="ptx", options=("-m", ""))


def test_compiled_code_agrees_and_a_stray_access_would_show():
    matrices, x = [random_matrix("exl3", 1024, 128, bits=2)], torch.randn(5, 1024).bfloat16()
    linear = TritonBackend("cpu", torch.bfloat16).linear(matrices)
    with intercept_launches(emulate):
        assert worst_row_error(linear(x), EXACT.linear(matrices)(x)) < 2e-3
        linear._products[0]._table.entries[0, 0] += 4
        with pytest.raises(AssertionError, match="misaligned"):
            linear(x)
        linear._products[0]._table.entries[0, 0] = 4096
        with pytest.raises(AssertionError, match="outside every tensor"):
            linear(x)


def test_launch_counts():
    pair = [random_matrix("exl3", 256, 128, bits=5), random_matrix("exl3", 256, 256, bits=2)]
    assert len(launches_of(META.linear(pair), rows_of(5, 256))) == 2
    assert len(launches_of(META.grouped_linear([random_matrix("fp8", 128, 32)] * 8), rows_of(5, 1024))) == 1
    assert len(launches_of(META.linear([random_matrix("dense", 128, 128)]), rows_of(5, 128))) == 1
    assert len(bank_launches(5)) == len(bank_launches(5, META, "fp4", "fp8")) == 3


def test_up_to_32_rows_take_one_pass_over_the_weights():
    linear = META.linear([random_matrix("exl3", 128, 1280, bits=6)])
    programs = [launches_of(linear, rows_of(rows, 128))[1].grid[0] for rows in (1, 32, 33)]
    assert programs == [10, 10, 20]


def test_sizes_and_row_counts_share_specialisations():
    launches = [
        launch
        for inputs, outputs in ((128, 128), (2048, 384), (1280, 2048))
        for rows in (1, 5, 16, 20, 128)
        for launch in launches_of(
            META.linear([random_matrix("exl3", inputs, outputs)]), rows_of(rows, inputs)
        )
    ]
    assert [launch.name for launch in distinct_launches(launches)] == ["exl3_input", *["exl3_product"] * 2]


@pytest.mark.parametrize("format", ["exl3", "fp4"])
def test_repacking_adds_only_a_table_row(format):
    matrix = random_matrix(format, 256, 384, bits=2.5)
    assert 0 < META.linear([matrix]).nbytes - matrix.nbytes <= 128


@pytest.mark.parametrize("format", ["exl3", "fp4"])
def test_a_bank_reserves_little_more_than_its_size(format):
    """V4's matrices, allocated one by one, would reserve 11% more at 3 bits and 18% more in FP4."""
    stored = random_expert(format, 4096, 2048, bits=3)
    expert = Expert(*(matrix.map_tensors(lambda tensor: tensor.to("meta")) for matrix in stored))
    tensors = META.expert_bank([expert] * 15, expert, 10.0)._table._tensors
    assert reserved_share([tensor for tensor in tensors if tensor.nbytes > 1 << 20]) < 1.02


def test_repacking_in_chunks_changes_nothing(monkeypatch):
    trellis = random_matrix("exl3", 640, 256, bits=3.5).trellis
    original, whole = trellis.clone(), trellis_kernels.repack_trellis(trellis, "cpu")
    monkeypatch.setattr(trellis_kernels, "_REPACK_BYTES", 2 * whole[:, 0].nbytes)
    assert torch.equal(trellis_kernels.repack_trellis(trellis, "cpu"), whole)
    assert torch.equal(trellis, original)


@pytest.mark.parametrize("name", ["fp4", "fp8-128", *SCALED])
def test_repacking_codes_in_chunks_changes_nothing(monkeypatch, name):
    matrix = make_matrix(name, 200, 300)
    whole, factor = repacking.repack_codes(matrix, "cpu")
    monkeypatch.setattr(repacking, "_CHUNK_WEIGHTS", 1)
    chunked, same_factor = repacking.repack_codes(matrix, "cpu")
    assert torch.equal(chunked, whole)
    assert factor == same_factor


@pytest.mark.parametrize(
    ("name", "bits"), [("w4a16", 4.25), ("w4a16-asym-32", 5), ("fp8-channel", 8.25), ("nvfp4", 4.5)]
)
def test_codes_stay_packed_on_a_card(name, bits):
    assert 0 < META.linear([make_matrix(name, 256, 384)]).nbytes - 256 * 384 * bits / 8 <= 128


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("name", ["w4a16", "w4a16-asym-32", "w8a16-asym-64", "fp8-block", "nvfp4"])
def test_codes_decode_in_registers_and_agree_as_compiled(name):
    matrices, x = [make_matrix(name, 200, 100)], torch.randn(5, 200).bfloat16()
    compiled = compile_launch(launches_of(META.linear(matrices), x)[1], 86)
    [loop] = decoding_loops(compiled.sass, marker="HMMA", weights=8)
    assert (loop.weights, compiled.local_bytes) == (128, 0)
    assert loop.per_weight < 3.25
    assert not [name for name in loop.opcodes if name.startswith(("STS", "LDS", "SHFL"))]
    with intercept_launches(emulate):
        y = TritonBackend("cpu", torch.bfloat16).linear(matrices)(x)
    assert worst_row_error(y, EXACT.linear(matrices)(x)) < 2e-3


def test_the_expert_loop_stays_in_registers():
    compiled = compile_launch(bank_launches(5)[1], 86)
    two_bits, five_bits = sorted(decoding_loops(compiled.sass))
    assert two_bits.per_weight < 5.25
    assert five_bits.per_weight < 6
    assert "LDG.E.128" in two_bits.opcodes
    assert not [
        name for name in two_bits.opcodes + five_bits.opcodes if name.startswith(("STS", "LDS", "SHFL"))
    ]
    assert compiled.local_bytes == 0
    assert compiled.registers <= 128  # four programs on a multiprocessor


def test_the_next_weights_are_fetched_before_these_are_decoded():
    """Else each pass waits for memory. A block of b bits takes a thread b + 1 loads."""
    head = launches_of(META.linear([random_matrix("exl3", 128, 128, bits=6)]), rows_of(5, 128))
    loops = [
        loop
        for launch in (bank_launches(5)[1], head[1])
        for loop in decoding_loops(compile_launch(launch, 86).sass)
    ]
    early = [loop.opcodes[: loop.instructions // 10] for loop in loops]
    assert sorted(sum(name.startswith("LDG") for name in names) for names in early) == [3, 6, 7]


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 20])
def test_the_fp4_and_fp8_loops_stay_in_registers(rows):
    compiled = compile_launch(bank_launches(rows, META, "fp4", "fp8")[1], 86)
    fp4, fp8 = sorted(decoding_loops(compiled.sass, marker="HMUL2", weights=2))
    assert (fp4.weights, fp8.weights) == (128, 128)
    assert fp4.per_weight < 2.75
    assert fp8.per_weight < 3.25
    assert not [name for name in fp4.opcodes + fp8.opcodes if name.startswith(("STS", "LDS", "SHFL"))]
    assert compiled.local_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codebook", "bits"), [*(("mul1", bits) for bits in rates("mul1")), ("mcg", 4), ("3inst", 6)]
)
def test_no_rate_spills_on_a_3090(codebook, bits):
    """Kernels take their sizes at run time, so these are also the dense family's large products."""
    expert = random_expert(bits=bits, codebook=codebook)
    linear, bank = META.linear([expert.up]), META.expert_bank([expert], expert, 10.0)
    for rows in (7, 128):
        x = rows_of(rows, 128)
        for launches in (launches_of(linear, x), launches_of(bank, x, *random_choices(rows, 1, 1))):
            assert compile_launch(launches[1], 86).local_bytes == 0, (launches[1].name, rows)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_LIMITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_formats_and_odd_sizes_compile(architecture, dtype):
    """What a V4.1 round launches is compiled by the drafter's own tests."""
    backend = TritonBackend("meta", dtype)
    matrices = [
        random_matrix("exl3", 256, 128, bits=8, codebook="3inst"),
        random_matrix("exl3", 1, 1, bits=3.5),
        random_matrix("fp8", 1, 1),
        random_matrix("fp8", 256, 128),
        random_matrix("fp4", 2, 1),
        random_matrix("w4a16-asym", 256, 128, group=32),
        random_matrix("fp8-block", 256, 128),
        random_matrix("dense", 256, 4096),
        random_matrix("dense", 256, 128),
        random_matrix("dense", 256, 4096, dtype=torch.float32),
        random_matrix("dense", 1, 1, dtype=torch.float16),
    ]
    launches = [*bank_launches(20, backend, "fp8"), *bank_launches(20, backend, "dense")]
    for matrix in matrices:
        for input_dtype in {dtype, torch.float32}:
            launches += launches_of(backend.linear([matrix]), rows_of(20, matrix.in_features, input_dtype))
    for launch in distinct_launches(launches):
        assert compile_launch(launch, architecture).shared_bytes <= SHARED_MEMORY_LIMITS[86], launch.kwargs


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (rows_of(2, 127), r"expected floats \[rows, 128\]"),
        (rows_of(2, 128, torch.int32), "expected floats"),
        (rows_of(2, 256)[:, ::2], "unit stride"),
        (torch.empty(2, 128), "the input is on cpu"),
    ],
)
def test_wrong_inputs_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        META.linear([random_matrix("exl3", 128, 128)])(x)


def test_wrong_choices_are_refused():
    bank = META.expert_bank([random_expert()] * 2, random_expert(), 10.0)
    expert_ids, weights = random_choices(3, 2, 2)
    for choices in (
        (expert_ids.int(), weights),
        (expert_ids, weights[:2]),
        (expert_ids.T.contiguous().T, weights),
    ):
        with pytest.raises(ValueError, match="must be contiguous"):
            launches_of(bank, rows_of(3, 128), *choices)


def test_wrong_matrices_are_refused():
    with pytest.raises(ValueError, match="one input width"):
        META.linear([random_matrix("dense", 8, 8), random_matrix("dense", 9, 8)])
    with pytest.raises(ValueError, match="don't fit a width of 128"):
        META.expert_bank([random_expert(hidden=256)], random_expert(), 10.0)
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        TritonBackend("meta", torch.float16)

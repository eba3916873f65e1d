import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dspark.exl3.backends.native import NativeBackend, tiers
from dspark.exl3.backends.reference import ReferenceBackend
from dspark.exl3.formats import (
    DenseMatrix,
    Exl3Matrix,
    Fp4Matrix,
    Fp8Matrix,
    IntegerMatrix,
    NvFp4Matrix,
    ScaledMatrix,
)
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.formats.trellis import CODEBOOKS, codebook_values, hadamard, pack_states
from dspark.exl3.interface import Expert
from dspark.exl3.launch import intercept_launches
from support.matrices import (
    EXL3_KINDS,
    FORMATS,
    make_expert,
    make_input,
    make_matrix,
    make_routing,
    relative_error,
    seeded,
)

REFERENCE = ReferenceBackend("cpu", torch.float32)
LIMITS = {torch.float32: 5e-6, torch.bfloat16: 1e-3}
HIDDEN = 200


@pytest.fixture(params=tiers.TIERS)
def tier(request):
    return request.param


@pytest.fixture(params=LIMITS, ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def backend(tier, dtype):
    return NativeBackend(dtype, tier=tier)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def mixed_bank(backend, limit=2.0):
    """Five routed experts and a shared one, which differ in format, rate and width."""
    names = [
        ("k2",) * 3,
        ("k3.5", "k6", "mcg"),
        ("fp4",) * 3,
        ("bf16", "fp32", "fp16"),
        ("k2", "bf16", "fp8"),
    ]
    routed = (make_expert(formats, HIDDEN, 150, seed) for seed, formats in enumerate(names))
    return backend.expert_bank(routed, make_expert(("k6", "k2", "fp8-128"), HIDDEN, 290, seed=9), limit)


def every_format(backend):
    return backend.linear([make_matrix(name, HIDDEN, 130) for name in FORMATS])


def test_every_codebook_and_rate_matches_the_reference(backend, dtype):
    x = make_input(7, 300)
    for codebook, bits in EXL3_KINDS:
        matrix = random_matrix("exl3", 300, 140, bits=bits, codebook=codebook, generator=seeded(1))
        error = relative_error(backend.linear([matrix])(x), REFERENCE.linear([matrix])(x))
        assert error < LIMITS[dtype], (codebook, bits)


def bare(trellis, codebook):
    k, n = 16 * trellis.shape[0], 16 * trellis.shape[1]
    return Exl3Matrix(trellis, torch.ones(k).half(), torch.ones(n).half(), codebook, k, n)


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_all_states_decode_with_their_fp16_rounding(tier, codebook):
    # At 8 bits a state is two neighbouring bytes, so these streams hold each state at an odd position.
    stream = torch.arange(1 << 16, dtype=torch.int32)[:, None] >> torch.tensor([8, 0], dtype=torch.int32)
    matrix = bare(pack_states(stream.view(8, 64, 256) & 0xFF, 8), codebook)
    inner = hadamard(NativeBackend(torch.float32, tier=tier).linear([matrix])(hadamard(torch.eye(128))))
    expected = hadamard(hadamard(matrix.dequantize()).T)
    assert (inner - expected).abs().max() < 1e-5  # wrong rounding would be off by 1e-4 or more
    assert torch.isin(codebook_values(codebook), inner.half()).sum() >= (codebook_values(codebook) != 0).sum()


def test_the_default_products_take_an_integer_kernel_at_every_rate(tier):
    x = make_input(2, 256)
    for bits in (bits for codebook, bits in EXL3_KINDS if codebook == "mul1"):
        matrix = random_matrix("exl3", 256, 128, bits=bits, generator=seeded(2))
        integer, exact = (NativeBackend(dtype, tier=tier).linear([matrix])(x) for dtype in reversed(LIMITS))
        assert torch.equal(integer, exact) == (tier == "portable"), bits


def test_integer_sums_hold_at_their_worst(tier):
    # State 0 is the codebook's most negative value, and one input's transform is flat at full scale.
    matrix, x = bare(torch.zeros(8, 8, 32, dtype=torch.int16), "mul1"), torch.eye(128)[:1]
    y = NativeBackend(torch.bfloat16, tier=tier).linear([matrix])(torch.cat([x, -x]))
    assert relative_error(y, REFERENCE.linear([matrix])(torch.cat([x, -x]))) < 1e-3


def test_every_fp8_byte_and_scale_decodes_exactly(tier):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    scales = torch.tensor([0, 1, 100, 127, 140, 246], dtype=torch.uint8)
    matrix = Fp8Matrix(codes.repeat(32 * len(scales), 1), scales[:, None].repeat(1, 8), 32)
    y = NativeBackend(torch.float32, tier=tier).linear([matrix])(torch.eye(254))
    assert torch.equal(y, matrix.dequantize().T)


def test_every_fp4_byte_and_scale_decodes_exactly(tier):
    scales = torch.arange(253, dtype=torch.uint8)  # past these, 6 times the scale overflows
    codes = torch.arange(256, dtype=torch.uint8).repeat(len(scales), 1)
    matrix = Fp4Matrix(codes, torch.stack([scales.roll(group) for group in range(16)], 1))
    y = NativeBackend(torch.float32, tier=tier).linear([matrix])(torch.eye(512))
    assert torch.equal(y, matrix.dequantize().T)


def test_every_nvfp4_byte_and_scale_decodes_exactly(tier):
    scales = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = torch.arange(256, dtype=torch.uint8).repeat(len(scales), 1)
    scale = torch.stack([scales.roll(group) for group in range(32)], 1)
    matrix = NvFp4Matrix(codes, scale, torch.tensor(4.0), divides=True)
    y = NativeBackend(torch.float32, tier=tier).linear([matrix])(torch.eye(512))
    assert torch.equal(y, matrix.dequantize().T)


@pytest.mark.parametrize("bits", [4, 8])
def test_every_integer_and_zero_point_decodes_exactly(tier, bits):
    codes = torch.stack([torch.arange(256, dtype=torch.uint8).roll(row) for row in range(256)])
    inputs, zero_points = 2048 // bits, codes[:4, : 32 * bits].contiguous().view(torch.int32).T
    scale = (make_input(256, 4) * 3).half()
    matrix = IntegerMatrix(codes, scale, zero_points, bits, inputs)
    y = NativeBackend(torch.float32, tier=tier).linear([matrix])(torch.eye(inputs))
    assert torch.equal(y, matrix.dequantize().T)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_16_bit_input_is_widened_exactly(tier, half):
    x = torch.arange(1 << 16).to(torch.int16).view(half)[:, None]
    y = NativeBackend(torch.float32, tier=tier).linear([DenseMatrix(torch.ones(1, 1))])(x)
    torch.testing.assert_close(y, x.float(), rtol=0, atol=0, equal_nan=True)


@given(
    tier=st.sampled_from(list(tiers.TIERS)),
    names=st.lists(st.sampled_from(list(FORMATS)), min_size=1, max_size=3),
    in_features=st.integers(1, 300),
    out_features=st.integers(1, 300),
    rows=st.integers(0, 140),
    input_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    grouped=st.booleans(),
)
def test_awkward_sizes_match_the_reference(
    tier, names, in_features, out_features, rows, input_dtype, grouped
):
    in_features += in_features % 2 if {"fp4", "nvfp4"} & {*names} else 0
    matrices = [make_matrix(name, in_features, out_features + i, i) for i, name in enumerate(names)]
    width = in_features * len(names) if grouped else in_features
    surroundings = torch.full((rows, width + 2), torch.nan, dtype=input_dtype)
    x = surroundings[:, 1:-1].copy_(make_input(rows, width))
    build = "grouped_linear" if grouped else "linear"
    y = getattr(NativeBackend(torch.float32, tier=tier), build)(matrices)(x)
    torch.testing.assert_close(y, getattr(REFERENCE, build)(matrices)(x), rtol=1e-5, atol=2e-5)


def test_wide_sums_take_the_exact_kernel(tier):
    matrices, x = [make_matrix("k2", 128, 128)], make_input(2, 128)
    wide = NativeBackend(torch.bfloat16, tier=tier).linear(matrices, wide_sums=True)
    assert torch.equal(wide(x), NativeBackend(torch.float32, tier=tier).linear(matrices)(x))


@pytest.mark.parametrize(("rows", "top_k", "limit"), [(1, 1, 2.0), (20, 3, 2.0), (131, 5, 1e9), (3, 0, 0.5)])
def test_the_bank_matches_the_reference(backend, dtype, rows, top_k, limit):
    arguments = (3 * make_input(rows, HIDDEN), *make_routing(rows, 5, top_k))
    expected = mixed_bank(REFERENCE, limit)(*arguments)
    assert relative_error(mixed_bank(backend, limit)(*arguments), expected) < 2 * LIMITS[dtype]


def test_the_activation_is_accurate_over_its_whole_range(tier):
    one = DenseMatrix(torch.ones(1, 1))
    x = torch.cat([torch.linspace(-80, 100, 2001), torch.tensor([-1e3, -1e30, 1e-20, 0])])[:, None]
    outputs = [
        backend.expert_bank([], Expert(one, one, one), 95)(x, *make_routing(len(x), 1, 0))
        for backend in (NativeBackend(torch.float32, tier=tier), REFERENCE)
    ]
    torch.testing.assert_close(*outputs, rtol=1e-6, atol=1e-38)


def test_a_rows_bits_depend_on_neither_the_row_count_nor_its_mates(backend):
    linear, bank = every_format(backend), mixed_bank(backend)
    x, (ids, weights) = make_input(135, HIDDEN), make_routing(135, 5, 3)
    products, sums = linear(x), bank(x, ids, weights)
    for rows in [*range(1, 24), 41]:
        assert torch.equal(linear(x[-rows:]), products[-rows:]), rows
        assert torch.equal(bank(x[-rows:], ids[-rows:], weights[-rows:]), sums[-rows:]), rows


@pytest.mark.parametrize("openmp", [tiers._OPENMP, 0], ids=["torch's threads", "own threads"])
def test_bits_do_not_depend_on_the_thread_count(dtype, openmp, set_threads, monkeypatch):
    monkeypatch.setattr(tiers, "_OPENMP", openmp)
    backend = NativeBackend(dtype)
    linear, bank = every_format(backend), mixed_bank(backend)
    x, routing = make_input(128, HIDDEN), make_routing(128, 5, 5)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(torch.cat([linear(x), bank(x, *routing)], 1))
    assert all(torch.equal(result, results[0]) for result in results)


def test_python_threads_can_share_a_product():
    linear = every_format(NativeBackend(torch.float32))
    inputs = [make_input(rows, HIDDEN, rows) for rows in range(1, 40)]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(linear, inputs), map(linear, inputs)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_own_row_alone(backend, poison):
    bank, routing = mixed_bank(backend), make_routing(4, 5, 2)
    dense_bank = backend.expert_bank([], make_expert(("fp32",) * 3, HIDDEN, 1), 2.0)
    for product in (
        every_format(backend),
        lambda x: bank(x, *routing),
        lambda x: dense_bank(x, *make_routing(4, 1, 0)),  # nothing but the clamps stands in the way
    ):
        x = make_input(4, HIDDEN)
        clean = product(x)
        x[2, 150] = poison
        y = product(x)
        assert not y[2].isfinite().any()
        assert torch.equal(y[[0, 1, 3]], clean[[0, 1, 3]])


def test_rows_of_any_magnitude_keep_their_accuracy(backend, dtype):
    x = make_input(5, HIDDEN) * torch.tensor([3e5, 1e30, 1e-25, 1, 0])[:, None]
    y = every_format(backend)(x)
    assert relative_error(y[:4], every_format(REFERENCE)(x)[:4]) < LIMITS[dtype]
    assert not y[4].any()


def test_the_bank_is_one_launch_that_reads_its_ids_when_it_runs():
    bank, launches = mixed_bank(NativeBackend(torch.float32)), []
    x, (ids, weights) = make_input(5, HIDDEN), make_routing(5, 5, 2)
    with intercept_launches(launches.append):
        out = bank(x, ids, weights)
    [launch] = launches
    ids.copy_(make_routing(5, 5, 2, seed=1)[0])
    launch.run()
    assert torch.equal(out, bank(x, ids, weights))


@pytest.mark.parametrize("name", FORMATS)
def test_packing_keeps_one_copy_and_leaves_the_original_alone(name):
    matrix, x = make_matrix(name, 256, 256), make_input(1, 256)
    linear = NativeBackend(torch.float32).linear([matrix])
    scale_words = matrix.scale_words().nbytes if isinstance(matrix, ScaledMatrix) else 0
    assert matrix.nbytes <= linear.nbytes <= matrix.nbytes + scale_words + 256
    assert torch.equal(matrix.dequantize(), make_matrix(name, 256, 256).dequantize())
    before, original = linear(x), weakref.ref(matrix)
    matrix.map_tensors(torch.Tensor.zero_)
    del matrix
    gc.collect(0)
    assert original() is None
    assert torch.equal(linear(x), before)


def test_inputs_that_would_be_read_out_of_bounds_are_refused():
    backend = NativeBackend(torch.float32)
    linear, bank = every_format(backend), mixed_bank(backend)
    x, (ids, weights) = make_input(2, HIDDEN), make_routing(2, 5, 2)
    for bad in (x[:, 1:], x[0], x[None], x.to("meta")):
        with pytest.raises(ValueError, match=r"CPU tensor \[rows, 200\]"):
            linear(bad)
    for routing, reason in [
        ((ids[:1], weights[:1]), r"must be \[2, top_k\]"),
        ((ids, weights[:, :1]), r"must be \[2, top_k\]"),
        ((ids.int(), weights), "int64"),
        ((ids, weights.half()), "fp32"),
        ((ids * 0 + 5, weights), "row 0 chose expert 5, but the bank has 5"),
        ((ids * 0 - 1, weights), "chose expert -1"),
    ]:
        with pytest.raises(ValueError, match=reason):
            bank(x, *routing)
    assert torch.equal(linear(x.T.contiguous().T), linear(x))


def test_matrices_that_would_be_read_out_of_bounds_are_refused():
    backend, exl3, fp8 = NativeBackend(torch.float32), make_matrix("k2", 128, 128), make_matrix("fp8", 64, 64)
    for matrices, reason in [
        ([], "one input width"),
        ([exl3, fp8], "one input width"),
        ([replace(exl3, in_features=129)], "don't fit"),
        ([replace(exl3, bias=exl3.svh[:5])], "don't fit"),
        ([replace(fp8, block=128)], "don't fit"),
        ([Fp4Matrix(fp8.weight, fp8.scale)], "don't fit"),
        ([replace(make_matrix("w4a16-row", 64, 8), inputs=128)], "don't fit"),
        ([replace(make_matrix("w4a16", 64, 8), scale=torch.ones(7, 1))], "don't fit"),
        ([replace(make_matrix("nvfp4", 64, 8), scale=fp8.scale)], "don't fit"),
        ([DenseMatrix(torch.ones(2, 2, dtype=torch.float64))], "float64"),
    ]:
        with pytest.raises(ValueError, match=reason):
            backend.linear(matrices)
    with pytest.raises(ValueError, match="expert 0's matrices"):
        backend.expert_bank([Expert(fp8, fp8, fp8)], Expert(exl3, exl3, exl3), 10)
    with pytest.raises(ValueError, match="not sse9"):
        NativeBackend(torch.float32, tier="sse9")

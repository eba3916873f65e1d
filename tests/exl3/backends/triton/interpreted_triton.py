"""The Triton back end against the reference. `test_triton.py` runs this interpreted, or on a card."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from dspark.exl3.backends.triton import TritonBackend, check, check_decoders
from dspark.exl3.backends.triton.experts import slabs
from dspark.exl3.backends.triton.plans import Plan
from dspark.exl3.formats import DenseMatrix, read_matrix
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.formats.trellis import rates
from support.golden import golden_set
from support.interpreter import INTERPRETED, ON_CARD
from support.matrices import SCALED, make_matrix
from support.mended_interpreter import dtype, mended_interpreter  # noqa: F401
from support.products import EXACT, random_choices, random_expert, worst_row_error

pytestmark = pytest.mark.usefixtures("poisoned_memory")

LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(device, dtype):  # noqa: F811
    return TritonBackend(device, dtype)


@pytest.fixture
def serving(device):
    return TritonBackend(device, torch.bfloat16)


@pytest.fixture
def assert_agrees(backend, device, dtype):  # noqa: F811
    def check(build, x, *choices):
        """The input lies among NaN, with a stride of its own."""
        x = x.to(dtype)
        surround = torch.full((len(x) + 2, x.shape[1] + 19), torch.nan, dtype=dtype, device=device)
        view = surround[1:-1, 3:-16].copy_(x)
        actual = build(backend)(view, *(tensor.to(device) for tensor in choices))
        assert worst_row_error(actual, build(EXACT)(x, *choices)) < LIMITS[dtype]

    return check


def test_decoders_match_the_reference(device):
    assert check_decoders(device) == []


def test_a_wrong_decoder_is_named(device, monkeypatch):
    right = check.codebook_values
    monkeypatch.setattr(check, "_CODED", ())  # they take seconds
    monkeypatch.setattr(check, "codebook_values", lambda name: right(name).roll(int(name == "mcg")))
    assert check_decoders(device) == ["mcg codebook (plain)"]


@pytest.mark.parametrize("bits", rates("mul1"))
def test_repacked_trellis_decodes_bit_for_bit(device, bits):
    assert check.trellis_agrees(bits, device)


def test_golden_layers(backend, device, dtype):  # noqa: F811
    folder = golden_set("exl3")
    tensors, expected = (
        load_file(folder / "checkpoint.safetensors"),
        load_file(folder / "expected.safetensors"),
    )
    cases = list(json.loads((folder / "cases.json").read_text()).items())
    thorough = ON_CARD or (INTERPRETED and dtype == torch.float32)
    for name, case in cases if thorough else cases[::7]:
        linear = backend.linear([read_matrix(tensors, name, case["in_features"], case["out_features"])])
        assert (
            worst_row_error(linear(expected[f"{name}.x"].to(device)), expected[f"{name}.y"]) < LIMITS[dtype]
        ), name


def test_matrices_of_any_format_share_an_input(assert_agrees):
    matrices = [
        replace(random_matrix("exl3", 200, 130, bits=2.5), bias=torch.randn(256).half()),
        random_matrix("fp8", 200, 33),
        random_matrix("dense", 200, 17),
        random_matrix("fp4", 200, 131),
        random_matrix("exl3", 200, 1, bits=5, codebook="mcg"),
        random_matrix("fp8", 200, 70, block=128),
        random_matrix("fp8", 200, 9, block=8),
        random_matrix("dense", 200, 5, dtype=torch.float16),
        random_matrix("dense", 200, 3, dtype=torch.float32),
    ]
    assert_agrees(lambda backend: backend.linear(matrices), torch.randn(9, 200))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("w4a16-asym-32", "fp8-block") else pytest.mark.slow)
        for name in SCALED
    ],
)
def test_codes_with_float_scales(assert_agrees, name):
    matrices = [make_matrix(name, 200, 130 if name == "fp8-block" else 100)]
    assert_agrees(lambda backend: backend.linear(matrices), torch.randn(2, 200))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "power"), [("w4a16-row", -70), ("w8a16-asym-64", 50), ("fp8-channel", 50)])
def test_float_scales_of_any_size_and_sign_keep_their_precision(assert_agrees, name, power):
    matrix = make_matrix(name, 128, 16)
    spread = (-2.0) ** -torch.arange(16)[:, None].to(matrix.scale)
    matrices = [replace(matrix, scale=matrix.scale * spread * 2.0**power)]
    assert_agrees(lambda backend: backend.linear(matrices), torch.randn(1, 128))


def test_every_nvfp4_scale_decodes_exactly(device):
    scale = (torch.arange(1024) % 255).byte().view(128, 8)
    scale[scale == 0x7F] = 0
    assert check._codes_agree(replace(check._trial_matrix("nvfp4"), scale=scale), device)


@pytest.mark.parametrize("format", ["exl3", "fp8", "dense"])
def test_grouped_products(assert_agrees, format):
    matrices = [random_matrix(format, 300, outputs) for outputs in (40, 7, 33)]
    assert_agrees(lambda backend: backend.grouped_linear(matrices), torch.randn(3, 900))


@pytest.mark.parametrize("format", ["fp8", "dense"])
def test_wide_tiles(serving, device, format):
    """Three groups of rows, a last run of outputs and a last piece of inputs, none of them full."""
    matrices = [random_matrix(format, 300, outputs) for outputs in (7, 33)]
    linear, x = serving.grouped_linear(matrices), torch.randn(35, 600).bfloat16()
    linear._products[0]._plans.chosen[64] = Plan(8, width=32, stages=3, wide=True)
    assert worst_row_error(linear(x.to(device)), EXACT.grouped_linear(matrices)(x)) < 1e-5


def test_uneven_splits_of_a_long_input(assert_agrees):
    matrix = random_matrix("exl3", 21 * 128 - 5, 100, bits=1)  # five splits, more than are added at a time
    assert_agrees(
        lambda backend: backend.linear([matrix], wide_sums=True), torch.randn(2, matrix.in_features)
    )


@pytest.mark.parametrize("format", ["exl3", "dense"])
def test_inputs_beyond_fp16_keep_their_precision(assert_agrees, format):
    matrix = random_matrix(format, 256, 128)
    x = torch.randn(5, 256) * torch.tensor([1e-30, 1e-7, 1.0, 3e5, 1e30])[:, None]
    assert_agrees(lambda backend: backend.linear([matrix]), x)


def mixed_bank(hidden=130):
    """Every format, inner widths that differ, and a limit that bites."""
    biased = random_expert("exl3", hidden, 100, bits=3.5)
    routed = [
        random_expert("exl3", hidden, bits=2),
        biased._replace(up=replace(biased.up, bias=torch.randn(128).half())),
        random_expert("fp8", hidden, 70),
        random_expert("fp4", hidden, 40)._replace(gate=random_matrix("dense", hidden, 40)),
        random_expert("dense", hidden, dtype=torch.float32)._replace(up=random_matrix("fp8", hidden, 128)),
    ]
    shared = random_expert("exl3", hidden, 140, bits=5, codebook="3inst")
    return lambda backend: backend.expert_bank(iter(routed), shared, 1.0)


def test_experts_of_any_format(assert_agrees, monkeypatch):
    monkeypatch.setattr(slabs, "_AWKWARD_BYTES", range(10_000, 70_000))  # so that some share a slab
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 100_000)
    expert_ids = torch.tensor([[4, 0], [1, 2], [0, 3]])
    assert_agrees(mixed_bank(), torch.randn(3, 130), expert_ids, torch.rand(3, 2))


def test_experts_with_split_inputs(assert_agrees):
    routed, shared = random_expert("dense", 11 * 128, 32), random_expert("dense", 11 * 128, 11)
    routed = routed._replace(gate=random_matrix("fp4", 11 * 128, 32))
    shared = shared._replace(up=random_matrix("fp8", 11 * 128, 11, block=128))
    choices = random_choices(1, 1, 1)
    assert_agrees(
        lambda backend: backend.expert_bank([routed], shared, 10.0), torch.randn(1, 11 * 128), *choices
    )


@pytest.mark.parametrize("format", ["dense", "fp8", "fp4"])
def test_experts_beyond_fp16(assert_agrees, format):
    def scaled(matrix, power):
        if format == "dense":
            return DenseMatrix(matrix.weight * 2.0**power)
        return replace(matrix, scale=matrix.scale + power)

    expert = random_expert(format)
    expert = expert._replace(up=scaled(expert.up, -40), down=scaled(expert.down, 40))
    choices = random_choices(2, 1, 1)
    assert_agrees(lambda backend: backend.expert_bank([expert], expert, 10.0), torch.randn(2, 128), *choices)


def test_fp4_scales_too_small_for_fp16_vanish(assert_agrees):
    matrix = random_matrix("fp4", 128, 128)
    matrix.scale[:, 1] = torch.arange(128).clamp(max=matrix.scale.max())
    assert_agrees(lambda backend: backend.linear([matrix]), torch.randn(1, 128))


def assert_rows_stand_alone(product, expected, *inputs):
    """35 rows fill one group of 32 and begin another. Rows 1 and 33 are broken."""
    inputs[0][1, 5], inputs[0][33, 0] = torch.nan, torch.inf
    whole = product(*inputs)
    broken = ~whole.isfinite().all(1).cpu()
    assert broken.nonzero().flatten().tolist() == [1, 33]
    assert whole[1].isnan().all()
    assert worst_row_error(whole.cpu()[~broken], expected[~broken]) < 2e-3
    for rows in ([34], [31, 8, 0, 17, 32], list(range(30, 19, -1))):
        assert torch.equal(product(*(tensor[rows] for tensor in inputs)), whole[rows])


@pytest.mark.parametrize(
    ("format", "width"),
    [
        ("exl3", 1024),
        ("fp8", 300),
        ("dense", 300),
        pytest.param("w4a16", 1024, marks=pytest.mark.slow),
        *(pytest.param(name, 200, marks=pytest.mark.slow) for name in ("w8a16-asym", "fp8-block", "nvfp4")),
    ],
)
def test_a_row_gets_the_same_bits_in_any_batch(serving, device, format, width):
    matrices, x = [random_matrix(format, width, 40)], torch.randn(35, width).bfloat16()
    assert_rows_stand_alone(serving.linear(matrices), EXACT.linear(matrices)(x), x.to(device))


@pytest.mark.parametrize(("routed", "shared"), [("exl3", "exl3"), ("fp4", "fp8")])
def test_a_row_gets_the_same_bits_from_experts_in_any_batch(serving, device, routed, shared):
    bank = ([random_expert(routed, bits=2) for _ in range(3)], random_expert(shared, bits=5), 10.0)
    inputs = (torch.randn(35, 128).bfloat16(), *random_choices(35, 3, 2))
    expected = EXACT.expert_bank(*bank)(*inputs)
    assert_rows_stand_alone(serving.expert_bank(*bank), expected, *(tensor.to(device) for tensor in inputs))


def test_the_order_in_which_programs_run_changes_nothing(serving, device, monkeypatch):
    """On a card, repeating a launch varies the order by itself."""
    linear = serving.linear([random_matrix("exl3", 1536, 128, bits=1)])
    x = torch.randn(3, 1536, device=device).bfloat16()
    expected = linear(x)
    if INTERPRETED:
        from triton.runtime.interpreter import interpreter_builder as builder

        def set_backwards(*index):
            type(builder).set_grid_idx(
                builder, *(n - 1 - i for i, n in zip(index, builder.grid_dim, strict=True))
            )

        monkeypatch.setattr(builder, "set_grid_idx", set_backwards)
    assert all(torch.equal(linear(x), expected) for _ in range(1000 if ON_CARD else 1))


def test_zero_rows_and_rows_of_zero(serving, device):
    linear = serving.linear([random_matrix("exl3", 128, 10), random_matrix("fp8", 128, 10)])
    assert linear(torch.empty(0, 128, device=device)).shape == (0, 20)
    assert not linear(torch.zeros(1, 128, device=device)).any()


if ON_CARD:

    @pytest.mark.parametrize("rows", [5, 20, 128])
    @pytest.mark.parametrize(
        ("format", "inputs", "outputs", "bits"),
        [
            ("exl3", 15360, 5120, 5),
            ("exl3", 5120, 129280, 6),
            ("fp8", 4096, 8192, 0),
            ("fp4", 5120, 2304, 0),
            ("w4a16-asym", 5120, 17408, 0),
            ("fp8-channel", 5120, 17408, 0),
            ("nvfp4", 5120, 248320, 0),
            ("dense", 5120, 128, 0),
            ("dense", 20480, 4096, 0),
        ],
    )
    def test_full_size_products_replay_from_a_graph(serving, device, format, inputs, outputs, bits, rows):
        matrices = [random_matrix(format, inputs, outputs, bits=bits)]
        linear, x = serving.linear(matrices), torch.zeros(rows, inputs, dtype=torch.bfloat16, device=device)
        linear(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = linear(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(out, linear(x))
        assert worst_row_error(out, type(EXACT)(device, torch.float32).linear(matrices)(x).cpu()) < 2e-3

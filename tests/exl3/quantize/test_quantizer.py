from dataclasses import replace

import pytest
import torch

from dspark.exl3.backends.native.tiers import TIERS
from dspark.exl3.backends.native.viterbi import nearest_states
from dspark.exl3.formats import DenseMatrix, Exl3Matrix, matrix_tensors, read_matrix
from dspark.exl3.formats.trellis import CODEBOOK_RMS, codebook_values, pack_states, unpack_states
from dspark.exl3.quantize import hessians, quantizer
from dspark.exl3.quantize.quantizer import quantize_matrix
from support.matrices import EXL3_KINDS, make_input, make_matrix, relative_error, seeded

# Bits per weight: (MSE over variance, best input RMS) of an exact search on Gaussian tiles with mul1.
OPTIMUM = {
    1: (0.272, 1.1),
    1.5: (0.138, 1),
    2: (0.0683, 1),
    2.5: (0.0346, 0.95),
    3: (0.0174, 0.9),
    3.5: (0.00876, 0.95),
    4: (0.00451, 0.85),
    5: (0.00115, 0.95),
    6: (2.9e-4, 0.9),
    7: (7.7e-5, 0.85),
    8: (2.0e-5, 0.85),
}


def squared_error(actual, expected):
    return float((actual.double() - expected).square().sum() / expected.double().square().sum())


def gaussian_errors(bits, codebook, count):
    """At falling input scales: from 5 bits up, a sample's few largest values decide which is best."""
    for step in range(5):
        tiles = make_input(count, 256) * (OPTIMUM[bits][1] - 0.025 * step) * CODEBOOK_RMS[codebook]
        stored = unpack_states(pack_states(nearest_states(tiles, bits, codebook), bits))
        yield squared_error(codebook_values(codebook)[stored], tiles)


@pytest.mark.parametrize(
    "bits", [2, 4, *(pytest.param(b, marks=pytest.mark.slow) for b in OPTIMUM if b not in (2, 4))]
)
def test_gaussian_error_is_within_three_percent_of_the_optimum(bits):
    assert any(error < 1.03 * OPTIMUM[bits][0] for error in gaussian_errors(bits, "mul1", 96))


@pytest.mark.parametrize("codebook", ["3inst", "mcg"])
def test_the_older_codebooks_come_close(codebook):
    assert any(error < 1.08 * OPTIMUM[4][0] for error in gaussian_errors(4, codebook, 32))


@pytest.mark.parametrize("tier", TIERS)
def test_a_tile_that_the_code_can_hold_is_found_exactly(tier):
    for codebook, bits in EXL3_KINDS:
        if codebook == "mul1" or bits == 3:
            trellis = torch.randint(1 << 16, (1, round(16 * bits)), generator=seeded(0)).to(torch.int16)
            tile = codebook_values(codebook)[unpack_states(trellis)]
            found = unpack_states(pack_states(nearest_states(tile, bits, codebook, tier=tier), bits))
            assert torch.equal(codebook_values(codebook)[found], tile), (codebook, bits)


@pytest.mark.parametrize(("bits", "codebook"), [(3.5, "mul1"), (5, "mcg")])
def test_a_stored_matrix_has_the_error_of_its_rate(bits, codebook):
    weight, reports = 0.02 * make_input(128, 128), []
    matrix = quantize_matrix(weight, bits, codebook=codebook, progress=reports.append)
    stored = read_matrix(matrix_tensors(matrix, "layer"), "layer", 128, 128)
    assert (stored.bits, stored.codebook) == (bits, codebook)
    assert squared_error(stored.dequantize(), weight) < 1.08 * OPTIMUM[bits][0]
    assert len(reports) > 1
    assert sum(reports) == weight.numel()


def test_padding_empty_lines_and_uneven_rows_cost_no_accuracy():
    weight, reports = make_input(70, 150), []
    weight[::2] *= 1000
    weight[0] = weight[:, 7] = 0
    decoded = quantize_matrix(weight.bfloat16(), 5, progress=reports.append).dequantize()
    assert not decoded[0].any()
    assert not decoded[:, 7].any()
    assert relative_error(decoded[1:], weight[1:]) < 1.3 * OPTIMUM[5][0] ** 0.5
    assert sum(reports) == weight.numel()


@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_weights_beyond_fp16s_range_are_shared_between_the_scales(scale):
    weight = scale * make_input(100, 100)
    assert squared_error(quantize_matrix(weight, 6).dequantize(), weight) < 1.1 * OPTIMUM[6][0]


def test_zero_weights_stay_zero():
    assert not quantize_matrix(torch.zeros(3, 5), 8, hessian=torch.eye(5)).dequantize().any()


def test_the_seed_decides_the_result_and_the_thread_count_does_not():
    weight, before = make_input(20, 20), torch.get_num_threads()
    trellises = []
    try:
        for threads, seed in [(1, 0), (2, 0), (1, 1)]:
            torch.set_num_threads(threads)
            trellises.append(quantize_matrix(weight, 6, seed=seed).trellis)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(trellises[0], trellises[1])
    assert not torch.equal(trellises[0], trellises[2])
    assert torch.equal(weight, make_input(20, 20))


def test_a_hessian_lowers_the_error_on_fresh_inputs_of_its_kind():
    weight = make_input(64, 200)
    x = make_input(1200, 20, 1) @ make_input(20, 200, 2) + 0.3 * make_input(1200, 200, 3)
    calibration, fresh = x[:1000], x[1000:]
    plain, calibrated = (
        squared_error(fresh @ quantize_matrix(weight, 4, hessian=hessian).dequantize().T, fresh @ weight.T)
        for hessian in (None, calibration.T @ calibration / 1000)
    )
    assert calibrated < plain / 3


def test_huge_inputs_that_the_weights_scale_back_do_not_drown_the_rest():
    sizes = torch.ones(128).index_fill(0, torch.tensor([3, 70]), 1000)
    weight = make_input(128, 128) / sizes
    x = (make_input(1000, 10, 1) @ make_input(10, 128, 2) + 0.3 * make_input(1000, 128, 3)) * sizes
    copy = quantize_matrix(weight, 6, hessian=x.T @ x / 1000)
    assert squared_error(x @ copy.dequantize().T, x @ weight.T) < OPTIMUM[6][0] / 5


def test_the_refit_repairs_both_scales(monkeypatch):
    monkeypatch.setattr(hessians, "PIECE", 128)
    exact, x = make_matrix("k6", 100, 200), make_input(300, 100)
    source, hessian = DenseMatrix(exact.dequantize()), x.T @ x
    suh, svh = (s * (1 + 0.05 * make_input(1, len(s), len(s))[0]).half() for s in (exact.suh, exact.svh))
    spoiled = replace(exact, suh=suh, svh=svh)
    refitted = hessians.refit_scales(source, spoiled, hessians.damped_metric(hessian, suh))
    expected = squared_error(x @ spoiled.dequantize().T, x @ source.weight.T) ** 0.5
    assert hessians.relative_error(source, spoiled, hessian) == pytest.approx(expected, rel=1e-3)
    assert hessians.relative_error(source, refitted, hessian) < expected / 20


def test_a_wide_matrix_is_never_floats_whole_and_loses_nothing_by_it(monkeypatch):
    weight, x, widths = make_input(300, 128).bfloat16(), make_input(200, 128, 1), []
    options = {"bits": 8, "hessian": x.T @ x}
    whole = quantize_matrix(weight, **options).dequantize()
    for module in (quantizer, hessians):
        monkeypatch.setattr(module, "PIECE", 128)
    for format in (DenseMatrix, Exl3Matrix):
        decode = format.dequantize
        monkeypatch.setattr(format, "dequantize", lambda m, d=decode: widths.append(m.out_features) or d(m))
    matrix = quantize_matrix(weight, **options)
    assert max(widths) == 128
    pieces = matrix.dequantize()
    errors = [squared_error(x @ decoded.T, x @ weight.float().T) for decoded in (pieces, whole)]
    assert errors[0] < 1.15 * errors[1]


@pytest.mark.parametrize(
    ("weight", "options", "reason"),
    [
        (torch.tensor([[1.0, torch.nan]]), {}, "NaN"),
        (torch.tensor([[1.0, torch.inf]]), {}, "infinity"),
        (torch.full((2, 2), 1e20), {}, "too large"),
        (torch.ones(4), {}, r"\[out, in\]"),
        (torch.ones(0, 4), {}, r"\[out, in\]"),
        (torch.ones(2, 2, dtype=torch.int8), {}, "float weights"),
        (torch.ones(2, 2), {"bits": 4.5}, "not 4.5"),
        (torch.ones(2, 2), {"bits": 2.5, "codebook": "mcg"}, "not 2.5"),
        (torch.ones(2, 2), {"codebook": "e8"}, "unknown codebook"),
        (torch.ones(2, 2), {"hessian": torch.eye(3)}, "shape"),
        (torch.ones(2, 2), {"hessian": torch.eye(2) * torch.nan}, "Hessian holds NaN"),
        (torch.ones(2, 2), {"hessian": -torch.eye(2)}, "not positive"),
    ],
)
def test_bad_input_is_refused(weight, options, reason):
    with pytest.raises(ValueError, match=reason):
        quantize_matrix(weight, **{"bits": 8} | options)

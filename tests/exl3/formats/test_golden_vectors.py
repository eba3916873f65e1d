"""Against vectors that exllamav3's own kernels produced."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dspark.exl3 import Exl3Linear
from dspark.exl3.backends.native import NativeBackend
from dspark.exl3.backends.native.tiers import TIERS
from dspark.exl3.backends.native.viterbi import nearest_states
from dspark.exl3.backends.reference import ReferenceBackend
from dspark.exl3.formats import read_matrix
from dspark.exl3.formats.trellis import (
    CODEBOOKS,
    codebook_values,
    decode_inner,
    pack_states,
    rates,
    unpack_states,
)
from support.golden import golden_set
from support.matrices import relative_error


@pytest.fixture(scope="module")
def folder():
    return golden_set("exl3")


@pytest.fixture(scope="module")
def cases(folder):
    tensors, expected = (load_file(folder / f"{name}.safetensors") for name in ("checkpoint", "expected"))
    listed = json.loads((folder / "cases.json").read_text())
    assert len(listed) == 29
    return [
        SimpleNamespace(
            name=name,
            tensors=tensors,
            matrix=read_matrix(tensors, name, case["in_features"], case["out_features"]),
            **case,
            **{part: expected[f"{name}.{part}"] for part in ("inner", "states0", "x", "y")},
        )
        for name, case in listed.items()
    ]


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_codebooks_match_bit_for_bit(folder, codebook):
    expected = load_file(folder / "codebooks.safetensors")[codebook]
    assert torch.equal(codebook_values(codebook).view(torch.int16), expected.view(torch.int16))


def test_trellises_decode_bit_for_bit(cases):
    for case in cases:
        matrix = case.matrix
        assert (matrix.codebook, matrix.bits) == (case.codebook, case.K)
        states = unpack_states(matrix.trellis)
        assert torch.equal(states[0, 0], case.states0.int() & 0xFFFF), case.name
        assert torch.equal(pack_states(states, matrix.bits), matrix.trellis), case.name
        inner = decode_inner(matrix.trellis, matrix.codebook)
        assert torch.equal(inner.view(torch.int16), case.inner.view(torch.int16)), case.name


def test_dequantized_weights_give_the_outputs(cases):
    for case in cases:
        bias = 0 if case.matrix.bias is None else case.matrix.bias[: case.out_features]
        assert relative_error(case.x.float() @ case.matrix.dequantize().T + bias, case.y) < 1e-5, case.name


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-3)])
@pytest.mark.parametrize("tier", [None, *TIERS])
def test_back_ends_give_the_outputs(cases, tier, dtype, limit):
    backend = NativeBackend(dtype, tier=tier) if tier else ReferenceBackend("cpu", dtype)
    for case in cases:
        assert relative_error(backend.linear([case.matrix])(case.x), case.y) < limit, case.name


def test_the_public_layer_gives_the_outputs_with_or_without_true_sizes(cases):
    for case in cases:
        sizes = {"in_features": case.in_features, "out_features": case.out_features}
        y = Exl3Linear.load(case.tensors, case.name, **sizes)(case.x)
        assert relative_error(y, case.y) < 1e-5, case.name
        assert torch.equal(Exl3Linear.load(case.tensors, case.name)(case.x)[:, : case.out_features], y)


@pytest.mark.parametrize("bits", rates("mul1"))
def test_viterbi_errors_are_within_a_percent_of_upstreams(folder, bits):
    golden = load_file(folder / "viterbi.safetensors")
    name = f"mul1_k{bits:g}".replace(".", "p")
    tiles = golden[f"{name}.tiles"].float()
    stored = unpack_states(pack_states(nearest_states(tiles, bits, "mul1"), bits))
    error = (codebook_values("mul1")[stored] - tiles).square().sum()
    assert float(error) == pytest.approx(float(golden[f"{name}.sq_err"].sum()), rel=0.01)

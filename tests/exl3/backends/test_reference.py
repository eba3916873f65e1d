import pytest
import torch
from torch.nn.functional import silu

from dspark.exl3 import Exl3Linear
from dspark.exl3.backends import reference
from dspark.exl3.backends.reference import ReferenceBackend
from dspark.exl3.formats import DenseMatrix, Fp4Matrix, Fp8Matrix, matrix_tensors
from dspark.exl3.selection import select_backend
from support.matrices import FORMATS, make_expert, make_input, make_matrix, make_routing, relative_error

EXACT = ReferenceBackend("cpu", torch.float32)
SERVING = ReferenceBackend("cpu", torch.bfloat16)


@pytest.mark.parametrize("name", FORMATS)
def test_decoding_in_chunks_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_WEIGHTS", 1)
    matrix, x = make_matrix(name, 130, 300), make_input(3, 130)
    assert relative_error(EXACT.linear([matrix])(x), x @ matrix.dequantize().T) < 1e-5


def test_fp8_values_follow_the_format():
    weight = torch.tensor([[0x38, 0xC0, 0x7E, 0x01] + [0] * 28 + [0x3C]], dtype=torch.uint8)
    decoded = Fp8Matrix(weight, torch.tensor([[127, 124]], dtype=torch.uint8), 32).dequantize()
    assert decoded[0, [0, 1, 2, 3, 32]].tolist() == [1, -2, 448, 2**-9, 1.5 / 8]


def test_fp4_values_follow_the_format():
    weight = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0xF9] + [0] * 11 + [0x0D]], dtype=torch.uint8)
    decoded = Fp4Matrix(weight, torch.tensor([[127, 124]], dtype=torch.uint8)).dequantize()
    assert decoded[0, [*range(10), 32]].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6, -3 / 8]


@pytest.mark.parametrize(("name", "rounding"), [("k2", torch.float16), ("fp8", torch.bfloat16)])
def test_the_serving_profile_rounds_inputs_alone(name, rounding):
    matrices, x = [make_matrix(name, 128, 128)], make_input(2, 128)
    assert torch.equal(SERVING.linear(matrices)(x), EXACT.linear(matrices)(x.to(rounding)))
    assert not torch.equal(SERVING.linear(matrices)(x), EXACT.linear(matrices)(x))


def test_the_serving_profile_takes_inputs_beyond_fp16():
    matrices, x = [make_matrix("k2", 128, 128)], make_input(2, 128) * torch.tensor([[1e5], [1e30]])
    assert 1e-5 < relative_error(SERVING.linear(matrices)(x), EXACT.linear(matrices)(x)) < 1e-3


def test_the_bank_is_the_weighted_sum_of_clamped_experts():
    *routed, shared = experts = [make_expert(("k2", "fp8", "bf16"), 40, 24, seed) for seed in range(4)]
    x, (ids, weights) = 3 * make_input(5, 40), make_routing(5, 3, 2)

    def apply(expert, row):
        gate, up, down = (matrix.dequantize() for matrix in experts[expert])
        return down @ (silu((gate @ row).clamp(max=2)) * (up @ row).clamp(-2, 2))

    expected = [
        apply(3, x[row]) + sum(weights[row, i] * apply(ids[row, i], x[row]) for i in range(2))
        for row in range(5)
    ]
    assert relative_error(EXACT.expert_bank(routed, shared, 2)(x, ids, weights), torch.stack(expected)) < 1e-5


def test_gradients_reach_dense_weights():
    weight, x = torch.nn.Parameter(torch.zeros(3, 4)), make_input(2, 4)
    EXACT.linear([DenseMatrix(weight)])(x).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(3, 4))


def test_auto_is_native_on_a_cpu():
    assert select_backend("cpu", torch.float32).name.startswith("native-")
    assert select_backend("cpu", torch.float32, "reference").name == "reference"


@pytest.mark.parametrize(
    ("device", "choice", "reason"),
    [
        ("cpu", "fastest", "choose from auto"),
        ("cpu", "triton", "needs a cuda device"),
        ("cpu", "exllamav3", "needs a cuda device"),
        ("cuda", "native", "needs a cpu device"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(device, choice, reason, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=reason):
        select_backend(device, torch.float32, choice)


def test_the_public_layer_refuses_bad_input():
    tensors = matrix_tensors(make_matrix("k2", 200, 100), "layer")
    with pytest.raises(ValueError, match=r"other\.trellis is missing"):
        Exl3Linear.load(tensors, "other")
    layer = Exl3Linear.load(tensors, "layer")
    assert (layer.in_features, layer.out_features) == (256, 128)
    for x in (torch.ones(1, 128), torch.ones(1, 257), torch.ones(256), torch.ones(1, 256, dtype=torch.int32)):
        with pytest.raises(ValueError, match=r"expected floats \[rows, 256\]"):
            layer(x)
    with pytest.raises(ValueError, match=r"\[rows, 200\]"):
        Exl3Linear.load(tensors, "layer", in_features=200)(torch.ones(1, 199))
    with pytest.raises(ValueError, match="on meta"):
        layer(torch.ones(1, 256, device="meta"))

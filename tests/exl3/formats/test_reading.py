from collections import Counter, UserDict
from dataclasses import replace

import pytest
import torch

from dspark.exl3.formats import matrix_tensors, read_matrix, split_outputs
from dspark.exl3.formats.random import random_matrix
from support.matrices import FORMATS, SCALED, make_input, make_matrix


def stored(name):
    return matrix_tensors(make_matrix(name, 200, 250), "layer")


class CountingTensors(UserDict):
    def __init__(self, tensors):
        super().__init__(tensors)
        self.reads = Counter()

    def __getitem__(self, key):
        self.reads[key] += 1
        return self.data[key]


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_survives_storing_and_each_tensor_is_read_once(name):
    tensors = CountingTensors(stored(name))
    matrix = read_matrix(tensors, "layer", 200, 250)
    assert torch.equal(matrix.dequantize(), make_matrix(name, 200, 250).dequantize())
    assert tensors.reads == Counter(tensors.data.keys())


@pytest.mark.parametrize("name", FORMATS)
def test_headers_alone_are_enough_to_check_sizes(name):
    headers = {key: tensor.to("meta") for key, tensor in stored(name).items()}
    assert read_matrix(headers, "layer", 200, 250).nbytes == make_matrix(name, 200, 250).nbytes
    for sizes in [(120, 250), (200, 300)]:
        with pytest.raises(ValueError, match=r"layer\.(trellis|weight|weight_packed) has shape"):
            read_matrix(headers, "layer", *sizes)


def poisoned(tensor, value):
    tensor = tensor.clone()
    raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    raw.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("name", "suffix", "change", "reason"),
    [
        ("k2", "trellis", lambda t: None, "no layer.trellis"),
        ("k2", "trellis", lambda t: t.int(), "int16"),
        ("k2", "trellis", lambda t: t[0], "shape"),
        ("k2", "trellis", lambda t: t[:0], "shape"),
        ("k2", "trellis", lambda t: t[:4], "multiples of 128"),
        ("k2", "trellis", lambda t: t[..., :20], "not 1.25"),
        ("k2", "trellis", lambda t: t.repeat(1, 1, 5), "not 10"),
        ("mcg", "trellis", lambda t: t[..., :40], "not 2.5"),
        ("k2", "suh", lambda t: None, "missing"),
        ("k2", "suh", lambda t: t.bfloat16(), "float16"),
        ("k2", "suh", lambda t: poisoned(t, torch.nan), "NaN"),
        ("k2", "svh", lambda t: t[:128], "shape"),
        ("k2", "svh", lambda t: poisoned(t, torch.inf), "infinity"),
        ("k2", "su", lambda t: torch.zeros(3, dtype=torch.int16), "shape"),
        ("k2", "mul1", lambda t: t + 1, "unknown codebook"),
        ("k2", "mul1", lambda t: t.long(), "int32"),
        ("k2", "mul1", lambda t: t.repeat(2), "shape"),
        ("k2", "mcg", lambda t: stored("mcg")["layer.mcg"], "both"),
        ("k2", "weight", lambda t: torch.ones(250, 200), "both"),
        ("k2", "bias", lambda t: torch.ones(3), "shape"),
        ("k2", "bias", lambda t: torch.full((256,), 1e6), "infinity"),
        ("fp8", "scale", lambda t: None, "missing"),
        ("fp8", "scale", lambda t: t[:3], "shape"),
        ("fp8", "scale", lambda t: t.float(), "e8m0"),
        ("fp8", "scale", lambda t: poisoned(t, 0xFF), "NaN"),
        ("fp8", "weight", lambda t: poisoned(t, 0x7F), "NaN"),
        ("fp8", "weight", lambda t: poisoned(t, 0xFF), "NaN"),
        ("fp4", "weight", lambda t: t[0], "shape"),
        ("fp4", "scale", lambda t: None, "missing"),
        ("fp4", "scale", lambda t: stored("fp8")["layer.scale"], "shape"),
        ("fp4", "scale", lambda t: poisoned(t, 0xFF), "NaN"),
        ("bf16", "weight", lambda t: t.double(), "float64"),
        ("bf16", "weight", lambda t: t[0], "shape"),
        ("bf16", "scale", lambda t: stored("fp8")["layer.scale"], "goes with"),
        ("bf16", "weight_scale", lambda t: torch.ones(250, 1), "goes with"),
        ("bf16", "qweight", lambda t: torch.ones(1), "GPTQ or AWQ"),
        ("fp4", "weight_scale", lambda t: torch.ones(250, 1), "W8A8"),
        ("w4a16", "weight", lambda t: torch.ones(250, 200), "both"),
        ("w4a16", "weight_packed", lambda t: t.float(), "int32"),
        ("w4a16", "weight_packed", lambda t: t[:, :19], "25 columns at 4 bits"),
        ("w4a16", "weight_shape", lambda t: t - 1, "holds"),
        ("w4a16", "weight_shape", lambda t: None, "missing"),
        ("w4a16", "weight_scale", lambda t: torch.ones(250, 13), "each 32 or 64"),
        ("w4a16", "weight_scale", lambda t: poisoned(t, torch.inf), "infinity"),
        ("w4a16", "weight_g_idx", lambda t: torch.ones(200), "activation order"),
        ("w4a16-asym-32", "weight_zero_point", lambda t: t.T, "shape"),
        ("fp8-channel", "weight", lambda t: poisoned(t, 0x7F), "NaN"),
        ("fp8-channel", "weight_scale", lambda t: None, "missing"),
        ("fp8-channel", "weight_scale", lambda t: t.T, "by channel"),
        ("fp8-channel", "weight_scale", lambda t: t.byte(), "MXFP8"),
        ("fp8-block", "weight_scale", lambda t: torch.ones(4, 4), "by block"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "MXFP4"),
        ("nvfp4", "weight_scale", lambda t: t[:, :7], "shape"),
        ("nvfp4", "weight_scale", lambda t: poisoned(t, 0x7F), "NaN"),
        ("nvfp4", "weight_scale_2", lambda t: t.repeat(2), "one number"),
        ("nvfp4", "weight_scale_2", lambda t: None, "missing"),
        ("nvfp4", "pre_quant_scale", lambda t: torch.ones(200), "AWQ"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(name, suffix, change, reason):
    tensors, key = stored(name), f"layer.{suffix}"
    if (changed := change(tensors.pop(key, None))) is not None:
        tensors[key] = changed
    with pytest.raises(ValueError, match=reason) as refusal:
        read_matrix(tensors, "layer")
    assert key in str(refusal.value)


def test_a_global_scale_of_zero_is_refused():
    tensors = matrix_tensors(replace(make_matrix("nvfp4", 32, 4), divides=True), "layer")
    tensors["layer.weight_global_scale"].zero_()
    with pytest.raises(ValueError, match=r"layer\.weight_global_scale is 0"):
        read_matrix(tensors, "layer")


@pytest.mark.parametrize("name", sorted(SCALED.keys() - {"fp8-block"}))
def test_chosen_outputs_keep_their_weights_when_stored(name):
    matrix, ids = make_matrix(name, 200, 250), torch.arange(3, 250, 7)
    kept = read_matrix(matrix_tensors(matrix.take_outputs(ids), "layer"), "layer", 200, len(ids))
    assert torch.equal(kept.dequantize(), matrix.dequantize()[ids])


def test_legacy_signs_count_from_the_lowest_bit_and_yield_to_scales():
    tensors = stored("k2") | {"layer.su": torch.tensor([-0x7FFE] + [0] * 15, dtype=torch.int16)}
    assert read_matrix(tensors, "layer").suh is tensors["layer.suh"]
    del tensors["layer.suh"]
    assert (read_matrix(tensors, "layer").suh == -1).nonzero().flatten().tolist() == [1, 15]


@pytest.mark.parametrize("name", FORMATS)
def test_split_outputs_keeps_every_weight(name):
    matrix = make_matrix(name, 100, 384)
    parts = split_outputs(matrix, 3)
    torch.testing.assert_close(torch.cat([part.dequantize() for part in parts]), matrix.dequantize())


@pytest.mark.parametrize(
    ("name", "parts", "reason"),
    [
        ("k2", 4, "multiples of 128"),
        ("fp8", 16, "multiples of 32"),
        ("bf16", 3, "3 equal"),
        ("k2", 0, "0 equal"),
    ],
)
def test_split_outputs_says_where_it_cannot_cut(name, parts, reason):
    with pytest.raises(ValueError, match=reason):
        split_outputs(make_matrix(name, 128, 256), parts)


@pytest.mark.parametrize("name", FORMATS)
def test_random_matrices_keep_unit_rms(name):
    y = make_input(16, 300) @ make_matrix(name, 300, 200).dequantize().T
    assert 0.8 < y.std() < 1.25


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        (("int4", 8, 8), {}, "format"),
        (("fp4", 7, 8), {}, "even"),
        (("dense", 0, 8), {}, "positive"),
        (("exl3", 8, 8), {"bits": 9}, "not 9"),
    ],
)
def test_random_matrix_refuses_what_no_checkpoint_holds(arguments, options, reason):
    with pytest.raises(ValueError, match=reason):
        random_matrix(*arguments, **options)

"""Drafters and borrowed heads from compressed-tensors, ModelOpt and transformers' FP8."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from dspark.drafter import CheckpointError, Drafter, SelfCheckError
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checkpoint.saving import save_checkpoint
from dspark.drafter.checks.synthetic import DENSE_TINY, V41_TINY
from dspark.drafter.families.recognition import config_document
from dspark.drafter.loading import passing_needs
from dspark.exl3.formats import matrix_tensors
from dspark.exl3.formats.random import random_matrix
from support.checkpoints import tiny_tensors, write_checkpoint
from support.commands import run_json
from support.matrices import SCALED, make_input, make_matrix

SMALL = replace(DENSE_TINY, stages=1, sliding_windows=(None,), vocab_size=100, mlp_size=128)
W4A16 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


def compressed(*schemes, **keys):
    groups = {f"group_{index}": {"weights": scheme} for index, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "transform_config": {}} | keys


def write(folder, tensors, quantization, config=SMALL):
    document = config_document(config) | {"quantization_config": quantization}
    save_checkpoint(folder, tensors, {"config.json": document})
    return folder


def without(tensors, *modules):
    return {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] not in modules}


def trace(folder, **options):
    drafter = Drafter.load(folder, dtype="float32", slots=1, **options)
    drafter.insert([0] * 3, range(3), make_input(3, 384))
    return drafter.trace([0], [5], [2])


@pytest.fixture(scope="module")
def w4a16():
    return tiny_tensors(SMALL, native="w4a16")


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        (compressed(W4A16, transform_config={"config_groups": {"u": {}}}), "transform_config is not empty"),
        (compressed(W4A16, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config is not empty"),
        (compressed(W4A16, format="marlin-24"), "format is 'marlin-24'"),
        (compressed(W4A16, config_groups=[]), "config_groups is"),
        (compressed(W4A16 | {"num_bits": 3}), "group_0.weights.num_bits is 3"),
        (compressed(W4A16 | {"group_size": 96}), "group_size is 96"),
        (compressed(W4A16 | {"actorder": "group"}), "actorder is 'group'"),
        (compressed(W4A16, FP8 | {"num_bits": 4, "group_size": 32}), "group_1.weights.group_size is 32"),
        (compressed(W4A16, FP8 | {"strategy": "block", "block_structure": [64, 64]}), "block_structure"),
        # The config is sound, and the tensors are not what it describes.
        (compressed(W4A16 | {"symmetric": False}), "fc is stored as W4A16 in groups of 128 without zero"),
        (compressed(W4A16 | {"group_size": 64}), "none of quantization_config.config_groups"),
        (compressed(W4A16 | {"num_bits": 8}, FP8), "none of quantization_config.config_groups"),
    ],
)
def test_what_a_config_asks_beyond_our_formats_is_refused_by_key(tmp_path, w4a16, quantization, cause):
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint(write(tmp_path, w4a16, quantization))


def test_scales_for_activations_and_caches_change_nothing(tmp_path, w4a16):
    names = ("fc.input_scale", "fc.input_global_scale", "layers.0.self_attn.k_scale")
    scales = {name: torch.tensor(7.0) for name in (*names, "layers.0.self_attn.v_proj.v_scale")}
    quantization = compressed(W4A16 | {"actorder": "weight"}, kv_cache_scheme={"num_bits": 8})
    plain, scaled = write(tmp_path / "a", w4a16, None), write(tmp_path / "b", w4a16 | scales, quantization)
    assert Checkpoint(plain).identity() == Checkpoint(scaled).identity()
    torch.testing.assert_close(trace(scaled), trace(plain), rtol=0, atol=0)


def test_a_deepseek_drafter_ignores_how_its_target_was_quantised(tmp_path):
    tensors = tiny_tensors(native=True)
    assert Checkpoint(write(tmp_path / "a", tensors, {"quant_method": "awq"}, V41_TINY)).config == V41_TINY
    tensors = without(tensors, "head") | matrix_tensors(random_matrix("w4a16", 128, 512), "head")
    with pytest.raises(CheckpointError, match="quant_method is 'awq'"):
        Checkpoint(write(tmp_path / "b", tensors, {"quant_method": "awq"}, V41_TINY))


def test_quantised_markov_and_confidence_heads_draft_as_their_floats(tmp_path, w4a16):
    heads = {
        "markov_head.markov_w2": make_matrix("nvfp4", 32, 100),
        "confidence_head.proj": make_matrix("fp8-channel", 160, 1),
    }
    packed, floats = without(w4a16, "markov_head.markov_w2"), dict(w4a16)
    for name, matrix in heads.items():
        packed |= matrix_tensors(matrix, name)
        floats[f"{name}.weight"] = matrix.dequantize()
    folders = write(tmp_path / "packed", packed, None), write(tmp_path / "floats", floats, None)
    torch.testing.assert_close(*map(trace, folders), rtol=0, atol=1e-4)
    more, fewer = (sum(passing_needs(Checkpoint(folder)).values()) for folder in folders)
    assert more - fewer == 2 * 32 * 100


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_passes_every_format(tmp_path, dtype):
    folder = write(tmp_path, tiny_tensors(SMALL, formats=tuple(SCALED)), None)
    drafter = Drafter.load(folder, dtype=dtype, slots=1)
    drafter.self_check()
    sound = drafter._parts.built["fc"]
    drafter._parts.built["fc"] = lambda x: sound(x).roll(1, 1)
    with pytest.raises(SelfCheckError, match="fc is off by"):
        drafter.self_check()


def borrower(folder, head, pruned=None, **target_config):
    """A drafter in bf16, and its target."""
    config = replace(SMALL, pruned_vocab_size=pruned)
    tensors = tiny_tensors(config, native=True)
    lent = {
        "model.embed_tokens.weight": tensors["embed_tokens.weight"],
        "lm_head.input_scale": torch.ones(()),
    }
    save_checkpoint(folder / "target", lent | matrix_tensors(head, "lm_head"), {"config.json": target_config})
    write_checkpoint(folder / "drafter", without(tensors, "embed_tokens", "lm_head"), config)
    return Checkpoint(folder / "drafter", target=folder / "target")


@pytest.mark.parametrize("pruned", [None, 37])
@pytest.mark.parametrize("name", [*SCALED, "k2"])
def test_a_borrowed_head_loses_its_padding_and_pruned_rows_and_stays_packed(tmp_path, name, pruned):
    head = make_matrix(name, 128, 256)
    if pruned and name in ("fp8-block", "k2"):
        with pytest.raises(CheckpointError, match=f"{head.label} share scales, so it can't be pruned"):
            borrower(tmp_path, head, pruned)
        return
    checkpoint = borrower(tmp_path, head, pruned)
    kept, ids = checkpoint.matrix("lm_head"), checkpoint.target_ids() if pruned else slice(100)
    assert (kept.label, kept.nbytes) == (head.label, checkpoint.matrix_outline("lm_head").nbytes)
    torch.testing.assert_close(kept.dequantize(), head.dequantize()[ids], rtol=0, atol=1e-6)


def test_a_borrowed_head_follows_its_targets_config(tmp_path):
    head, unrelated = make_matrix("fp8-channel", 128, 100), W4A16 | {"num_bits": 3}
    borrower(tmp_path / "a", head, text_config={"quantization_config": compressed(unrelated, FP8)})
    borrower(tmp_path / "b", make_matrix("bf16", 128, 100), quantization_config={"quant_method": "awq"})
    with pytest.raises(CheckpointError, match=r"FP8 by channel, which none of .*target's quantization"):
        borrower(tmp_path / "c", head, quantization_config=compressed(W4A16))
    rotated = compressed(W4A16, transform_config={"config_groups": {"R1": {}}})
    with pytest.raises(CheckpointError, match=r"target's quantization_config\.transform_config is not empty"):
        borrower(tmp_path / "d", make_matrix("bf16", 128, 100), quantization_config=rotated)


def test_quantize_reads_these_formats_and_keeps_those_that_it_leaves(tmp_path):
    tensors = tiny_tensors(replace(SMALL, tap_layers=(1,)), formats=tuple(SCALED))
    source = write(tmp_path / "source", tensors, None, replace(SMALL, tap_layers=(1,)))
    [tap] = run_json("quantize", source, tmp_path / "copy", "--bits", 16, "--tap-bits", 8)["matrices"]
    assert tap["relative_error"] < 0.006
    copied = load_file(tmp_path / "copy" / "model.safetensors")
    for key, tensor in without(tensors, "fc").items():
        assert (copied[key].dtype, copied[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(copied[key].view(-1).view(torch.uint8), tensor.view(-1).view(torch.uint8)), key
    formats = run_json("inspect", tmp_path / "copy")["formats"]
    assert (formats["tap projection"], formats["head"]) == (["EXL3 K8"], ["W4A16"])
    assert formats["mlp"] == ["FP8 by block", "NVFP4", "W4A16"]

"""Small random drafters, written as users' checkpoints are."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from dspark.drafter.checks.synthetic import DENSE_TINY, DFLASH2_TINY, V4_TINY, V41_TINY, SyntheticWeights
from dspark.drafter.families.dense.attention import AttentionSpec, LatentSizes
from dspark.drafter.families.dense.logits import LogitSpec
from dspark.drafter.families.dense.mlp import MlpSpec
from dspark.drafter.families.dense.norms import NormSpec
from dspark.drafter.families.dense.rotary import Rotary
from dspark.drafter.families.recognition import config_document
from dspark.exl3.formats import DenseMatrix, matrix_tensors

from .matrices import SCALED, make_matrix

FULL_DENSE = replace(DENSE_TINY, sliding_windows=(None, None))
# The same layers in the flat formats.
LAYERS = config_document(FULL_DENSE)["transformer_layer_config"]
DEEPSPEC = LAYERS | {
    "architectures": ["Qwen3DSparkModel"],
    "target_layer_ids": [0, 1, 2],
    "num_target_layers": 4,
    "block_size": 5,
    "mask_token_id": 3,
    "markov_rank": 32,
}
DFLASH = LAYERS | {
    "architectures": ["DFlashDraftModel"],
    "block_size": 16,
    "dflash_config": {"target_layer_ids": [0, 1, 2], "mask_token_id": 3},
}


def tiny_tensors(config=V41_TINY, *, seed=0, dense=False, native=False, formats=()):
    """`formats` are keys of `matrices.FORMATS`, which the linears take in turn."""
    weights = SyntheticWeights(config, seed=seed, native=native)
    tensors = {name: weights.tensor(name) for name in weights.layout.tensors}
    for index, (name, sizes) in enumerate(weights.layout.linears.items()):
        matrix = (
            make_matrix(formats[index % len(formats)], *sizes, index) if formats else weights.matrix(name)
        )
        tensors |= matrix_tensors(DenseMatrix(matrix.dequantize().bfloat16()) if dense else matrix, name)
    if (ids := weights.target_ids()) is not None:
        tensors["d2t"] = ids - torch.arange(len(ids))
    return tensors


def write_checkpoint(folder, tensors, config=V41_TINY):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_document(config), indent=1))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_tiny_checkpoint(folder, base=V41_TINY, *, seed=0, dense=False, native=False, formats=(), **sizes):
    """EXL3 and FP8 unless `dense` or `native`. `sizes` override fields of `base`."""
    config = replace(base, **sizes)
    return write_checkpoint(
        folder, tiny_tensors(config, seed=seed, dense=dense, native=native, formats=formats), config
    )


def _attention_family(rope, interleaved=False, head_size=64, kv_heads=2, **attention):
    """A config's frequencies are read from its RoPE's keys, so none are given here."""
    rotary = Rotary((), 1.0, {"rope_type": "default", "rope_theta": 1e4} | rope, interleaved)
    sizes = {"max_positions": 1 << 20, "head_size": head_size, "kv_heads": kv_heads}
    spec = AttentionSpec(sliding_causal=False, **attention)
    return {"base": DENSE_TINY, "rotary": rotary, "attention": spec, **sizes}


# One for each way through attention's kernels but the plainest.
ATTENTION_FAMILIES = {
    "dense-per-row": _attention_family({}, window_per_row=True, bias=True, sinks=True),
    "dense-interleaved": _attention_family({"rope_dim": 48}, interleaved=True, value_scale=0.6),
    "dense-gemma": _attention_family(
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        kv_heads=1,
        is_gemma=True,
        keys_are_values=True,
    )
    | {
        "norms": NormSpec(sandwich=True),
        "mlp": MlpSpec("gelu_pytorch_tanh"),
        "logits": LogitSpec(embedding_scale=11.3, cap=5.0, scale=2.0),
    },
    "dense-latent": _attention_family({}, True, 80, 1, latent=LatentSizes(128, 64, 32, 16, 32)),
}
# All take the same taps, keep 16 context rows and draft 5 tokens.
FAMILIES = {
    "v41": {"base": V41_TINY},
    "v4": {"base": V4_TINY, "native": True},
    "dense": {"base": DENSE_TINY, "max_positions": 1 << 20},
    "dense-packed": {"base": DENSE_TINY, "max_positions": 1 << 20, "formats": tuple(SCALED)},
    "dense-rnn": {
        "base": DENSE_TINY,
        "max_positions": 1 << 20,
        "markov_kind": "rnn",
        "pruned_vocab_size": 300,
    },
    "dense-dflash2": {"base": DFLASH2_TINY, "max_positions": 1 << 20, "block_size": 5, "first_draft_row": 0},
    **ATTENTION_FAMILIES,
}


def write_family(folder, family, **sizes):
    options = FAMILIES[family] | sizes
    if family.startswith("dense"):  # a config has no key for the window of a full layer
        attention = options.get("attention", replace(options["base"].attention, sliding_causal=False))
        windows = (16 + attention.window_per_row,) * options.get("stages", 2)
        options = {"sliding_windows": windows, "attention": attention} | options
    return write_tiny_checkpoint(folder, **options)

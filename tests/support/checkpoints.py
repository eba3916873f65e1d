"""Small random drafters, written as users' checkpoints are."""

import json
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from dspark.drafter._config import config_document
from dspark.drafter._synthetic import V41_TINY, SyntheticWeights
from dspark.exl3._dequantize import dequantize
from dspark.exl3._matrices import DenseMatrix
from dspark.exl3._reading import matrix_tensors


def tiny_tensors(config=V41_TINY, *, seed=0, dense=False):
    weights = SyntheticWeights(config, seed=seed)
    tensors = {name: weights.tensor(name) for name in weights.layout.tensors}
    for name in weights.layout.linears:
        matrix = weights.matrix(name)
        tensors |= matrix_tensors(DenseMatrix(dequantize(matrix).bfloat16()) if dense else matrix, name)
    return tensors


def write_checkpoint(folder, tensors, config=V41_TINY):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_document(config), indent=1))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_tiny_checkpoint(folder, *, seed=0, dense=False, **sizes):
    """EXL3 and FP8 unless `dense`. `sizes` override fields of V41_TINY, such as hidden_size or tap_layers."""
    config = replace(V41_TINY, **sizes)
    return write_checkpoint(folder, tiny_tensors(config, seed=seed, dense=dense), config)

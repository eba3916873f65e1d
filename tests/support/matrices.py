"""Seeded matrices and inputs, and the measure of error that the kernel tests share."""

import torch

from dspark.exl3.formats.random import random_matrix
from dspark.exl3.formats.trellis import CODEBOOKS, rates
from dspark.exl3.interface import Expert

EXL3_KINDS = [(codebook, bits) for codebook in CODEBOOKS for bits in rates(codebook)]

# The formats of compressed-tensors and ModelOpt.
SCALED = {
    "w4a16": {"format": "w4a16"},
    "w4a16-asym-32": {"format": "w4a16-asym", "group": 32, "dtype": torch.float16},
    "w4a16-row": {"format": "w4a16", "group": None, "dtype": torch.float32},
    "w8a16-asym-64": {"format": "w8a16-asym", "group": 64},
    "fp8-tensor": {"format": "fp8-tensor"},
    "fp8-channel": {"format": "fp8-channel"},
    "fp8-block": {"format": "fp8-block", "dtype": torch.float32},
    "nvfp4": {"format": "nvfp4"},
}
# One for each native kernel family.
FORMATS = {
    "k2": {"format": "exl3", "bits": 2},
    "k3.5": {"format": "exl3", "bits": 3.5},
    "k6": {"format": "exl3", "bits": 6},
    "mcg": {"format": "exl3", "bits": 3, "codebook": "mcg"},
    "fp8": {"format": "fp8"},
    "fp8-128": {"format": "fp8", "block": 128},
    "fp4": {"format": "fp4"},
    "bf16": {"format": "dense"},
    "fp16": {"format": "dense", "dtype": torch.float16},
    "fp32": {"format": "dense", "dtype": torch.float32},
    **SCALED,
}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def make_matrix(name, in_features, out_features, seed=0):
    """`name` is a key of FORMATS."""
    sizes = {"in_features": in_features, "out_features": out_features}
    return random_matrix(**FORMATS[name], **sizes, generator=seeded(seed))


def make_expert(names, hidden, inner, seed=0):
    """`names` gives the formats of gate, up and down."""
    shapes = [(hidden, inner), (hidden, inner), (inner, hidden)]
    return Expert(*(make_matrix(names[i], *shapes[i], seed=3 * seed + i) for i in range(3)))


def make_input(rows, width, seed=0):
    return torch.randn(rows, width, generator=seeded(seed))


def make_routing(rows, experts, top_k, seed=0):
    weights, ids = torch.rand(rows, experts, generator=seeded(seed)).topk(top_k)
    return ids, weights


def relative_error(actual, expected):
    """The worst row's relative L2 error."""
    assert actual.shape == expected.shape
    actual, expected = actual.double(), expected.double()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())

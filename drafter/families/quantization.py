"""Obey or refuse, for a `quantization_config`.

Writers' lists of the linears that they skipped vary, so a linear's own tensors decide its format. The config
must not contradict them, nor ask for more than decoding. What it says of activations and caches doesn't
apply: they stay floats.
"""

from collections.abc import Iterator

from ...exl3.formats import IntegerMatrix, Matrix, NvFp4Matrix, ScaledFp8Matrix, ScaledMatrix
from ...exl3.formats.integer import INTEGER_BITS, INTEGER_GROUPS
from ...exl3.formats.nvfp4 import NVFP4_GROUP
from ...exl3.formats.scaled_fp8 import FP8_SCALE_BLOCK
from ..errors import CheckpointError
from .keys import Keys

QUANTIZATION_KEY = "quantization_config"

_METHODS = ("exl3", "compressed-tensors", "modelopt", "fp8")
_CONTAINERS = (  # compressed-tensors' `format`
    "pack-quantized",
    "float-quantized",
    "nvfp4-pack-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_BLOCK = [FP8_SCALE_BLOCK] * 2


def check_whole(quantization: Keys) -> None:
    """For a config that describes nothing but a drafter, so that all of it must be supported."""
    method = quantization.choice("quant_method", *_METHODS)
    refuse_transforms(quantization)
    if quantization.find("sparsity_config"):
        raise quantization.bad("sparsity_config", "is not empty, and sparse weights are not supported")
    quantization.choice("quant_algo", *_MODELOPT_ALGORITHMS)
    quantization.choice("weight_block_size", _BLOCK)
    if method == "compressed-tensors":
        quantization.choice("format", *_CONTAINERS)
        for scheme in _schemes(quantization):
            _check_scheme(scheme)


def refuse_transforms(quantization: Keys) -> None:
    """They may be folded into weights that stay floats, such as an embedding."""
    if quantization.find("transform_config"):
        raise quantization.bad("transform_config", "is not empty, and rotated weights are not supported")


def check_stored(quantization: Keys, name: str, matrix: Matrix) -> None:
    """The rest of the config may describe a target's other linears, which are never read."""
    if not isinstance(matrix, ScaledMatrix | NvFp4Matrix):
        return
    method = quantization.choice("quant_method", *_METHODS)
    if isinstance(matrix, ScaledFp8Matrix):
        quantization.choice("weight_block_size", _BLOCK)
    schemes = list(_schemes(quantization)) if method == "compressed-tensors" else []
    if schemes and not any(_describes(scheme, matrix) for scheme in schemes):
        raise CheckpointError(
            f"{name} is stored as {_details(matrix)}, which none of "
            f"{quantization.path_of('config_groups')} in config.json describes"
        )


def _schemes(quantization: Keys) -> Iterator[Keys]:
    """Each group's `weights`. A group may instead be a preset's list of targets, which says nothing."""
    for name, group in quantization.get("config_groups", dict, default={}).items():
        if isinstance(group, dict):
            keys = Keys(group, f"{quantization.path_of('config_groups')}.{name}.")
            if "weights" in keys:
                yield keys.section("weights")


def _check_scheme(scheme: Keys) -> None:
    if scheme.choice("type", "int", "float") == "int":
        scheme.choice("num_bits", *INTEGER_BITS)
        scheme.choice("actorder", False, "weight", "static")
        if scheme.choice("strategy", "group", "channel") == "group":
            scheme.choice("group_size", -1, *INTEGER_GROUPS)
        return
    scheme.choice("symmetric", True)
    if scheme.choice("num_bits", 8, 4) == 4:
        scheme.choice("group_size", NVFP4_GROUP)
    else:
        scheme.choice("strategy", "tensor", "channel", "block")
        scheme.choice("block_structure", _BLOCK)


def _describes(scheme: Keys, matrix: ScaledMatrix | NvFp4Matrix) -> bool:
    """Absent keys have compressed-tensors' defaults."""
    numbers = scheme.get("type", str, default="int"), scheme.get("num_bits", int, default=8)
    if isinstance(matrix, IntegerMatrix):
        size = scheme.get("group_size", int, default=-1)
        group = size if 0 < size < matrix.in_features else None
        stated = numbers, group, scheme.get("symmetric", bool, default=True)
        return stated == (("int", matrix.bits), matrix.stated_group, matrix.zero_points is None)
    if isinstance(matrix, NvFp4Matrix):
        return numbers == ("float", 4)
    return numbers == ("float", 8) and scheme.find("block_structure") in (None, _BLOCK)


def _details(matrix: ScaledMatrix | NvFp4Matrix) -> str:
    if not isinstance(matrix, IntegerMatrix):
        return matrix.label
    groups = f"in groups of {matrix.stated_group}" if matrix.stated_group else "by channel"
    return f"{matrix.label} {groups} {'without' if matrix.zero_points is None else 'with'} zero points"

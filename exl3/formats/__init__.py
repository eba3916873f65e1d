"""Weight matrices as checkpoints store them. Each format is a module, and an entry in `_FORMATS`."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ._base import fetch
from ._base import unpack_nibbles as unpack_nibbles
from .dense import DenseMatrix
from .exl3 import Exl3Matrix
from .fp4 import Fp4Matrix
from .fp8 import Fp8Matrix
from .integer import IntegerMatrix
from .nvfp4 import NvFp4Matrix
from .scaled import ScaledMatrix
from .scaled_fp8 import ScaledFp8Matrix

Matrix = Exl3Matrix | ScaledMatrix | NvFp4Matrix | Fp8Matrix | Fp4Matrix | DenseMatrix
_FORMATS: tuple[type[Matrix], ...] = (
    Exl3Matrix,
    IntegerMatrix,
    NvFp4Matrix,
    ScaledFp8Matrix,
    Fp8Matrix,
    Fp4Matrix,
    DenseMatrix,
)
# Tensors that show a format which is not among them.
_FOREIGN = {
    "qweight": "GPTQ or AWQ",
    "pre_quant_scale": "ModelOpt's AWQ or SmoothQuant",
    "weight_g_idx": "groups in activation order (actorder: group)",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}
# These serve the quantisation of activations and caches, which stay floats here.
_ACTIVATION_SCALES = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "output_scale", "q_scale", "k_scale", "v_scale"}
)


def is_activation_scale(key: str) -> bool:
    return key.rpartition(".")[2] in _ACTIVATION_SCALES


def is_quantized(names: Container[str], name: str) -> bool:
    """Whether the tensors' names show that the linear `name` is more than plain floats."""
    signs = ("trellis", "scale", "weight_packed", "weight_scale", "weight_scale_inv", *_FOREIGN)
    return any(f"{name}.{suffix}" in names for suffix in signs)


def read_matrix(
    tensors: Mapping[str, Tensor], name: str, in_features: int | None = None, out_features: int | None = None
) -> Matrix:
    """The linear called `name`, in whichever format its tensors show.

    Each tensor is fetched once. Meta tensors get every check but those on values. Sizes left out
    are taken as stored, which for EXL3 includes the padding.
    """
    for suffix, maker in _FOREIGN.items():
        if f"{name}.{suffix}" in tensors:
            raise ValueError(f"{name}.{suffix} belongs to {maker}, a weight format that is not supported")
    key, packed = f"{name}.weight", f"{name}.weight_packed"
    weight = tensors[key] if key in tensors else None  # noqa: SIM401 (a mapping may count its lookups)
    if packed in tensors:
        if weight is not None:
            raise ValueError(f"{key} and {packed} are both present; a linear has one format")
        weight = fetch(tensors, packed, (torch.int32, torch.uint8), (None, None))
    for format in _FORMATS:
        if matrix := format.read(tensors, name, weight, (out_features, in_features)):
            return matrix
    raise ValueError(f"{key} is missing, and there is no {name}.trellis")


def matrix_tensors(matrix: Matrix, name: str) -> dict[str, Tensor]:
    """What a checkpoint stores for `matrix`: the inverse of `read_matrix`."""
    return {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in matrix.stored().items()}


def split_outputs(matrix: Matrix, parts: int) -> list[Matrix]:
    """Cuts the outputs into equal runs, each a matrix with contiguous tensors."""
    if parts < 1 or matrix.out_features % parts:
        raise ValueError(f"{matrix.out_features} outputs can't be cut into {parts} equal parts")
    if parts == 1:
        return [matrix]
    width = matrix.out_features // parts
    pieces = (matrix.slice_outputs(part * width, (part + 1) * width) for part in range(parts))
    return [piece.map_tensors(Tensor.contiguous) for piece in pieces]

"""Weight matrices as checkpoints store them. Each format is a module, and an entry in `_FORMATS`."""

from collections.abc import Mapping

from torch import Tensor

from .dense import DenseMatrix
from .exl3 import Exl3Matrix
from .fp4 import Fp4Matrix
from .fp8 import Fp8Matrix

Matrix = Exl3Matrix | Fp8Matrix | Fp4Matrix | DenseMatrix
_FORMATS: tuple[type[Matrix], ...] = (Exl3Matrix, Fp8Matrix, Fp4Matrix, DenseMatrix)


def read_matrix(
    tensors: Mapping[str, Tensor], name: str, in_features: int | None = None, out_features: int | None = None
) -> Matrix:
    """The linear called `name`, in whichever format its tensors show.

    Each tensor is fetched once. Meta tensors get every check but those on values. Sizes left out
    are taken as stored, which for EXL3 includes the padding.
    """
    key = f"{name}.weight"
    weight = tensors[key] if key in tensors else None  # noqa: SIM401 (a mapping may count its lookups)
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

"""Quantises a checkpoint's linears, one at a time, and copies the rest."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from ..drafter._checkpoint import Checkpoint
from ..drafter._config import QUANTIZED_KEY, QUANTIZED_VERSION
from ..drafter._layout import DRAFT_TO_TARGET
from ..drafter._saving import require_vacant, save_checkpoint
from ..exl3._dequantize import dequantize
from ..exl3._format import check_rate
from ..exl3._matrices import Exl3Matrix
from ..exl3._quantize import quantize_matrix
from ..exl3._reading import matrix_tensors
from ._progress import progress_bar


@dataclass(frozen=True)
class Rates:
    bits: float
    expert_bits: float
    head_bits: float


@dataclass(frozen=True)
class QuantizedMatrix:
    name: str
    bits: float
    relative_error: float  # Frobenius, against the source's weights


def quantize_checkpoint(source: str, dest: Path, rates: Rates) -> list[QuantizedMatrix]:
    for rate in vars(rates).values():
        check_rate(rate, "mul1")
    require_vacant(dest)
    checkpoint = Checkpoint(source)
    layout, files = checkpoint.layout, {}
    if (frequent := checkpoint.folder.read_json("markov_top_tokens.json")) is not None:
        files["markov_top_tokens.json"] = frequent
    tensors = {name: checkpoint.tensor(name) for name in layout.tensors.keys() - checkpoint.borrowed}
    if checkpoint.target_ids() is not None:
        tensors[DRAFT_TO_TARGET] = checkpoint.tensor(DRAFT_TO_TARGET)

    report = []
    with progress_bar("Quantising", sum(k * n for k, n in layout.linears.values())) as advance:
        for name, (k, n) in layout.linears.items():
            matrix, bits = checkpoint.matrix(name), _rate_of(name, checkpoint, rates)
            if bits is None or (isinstance(matrix, Exl3Matrix) and matrix.bits == bits):
                advance(k * n)
            else:
                weight = dequantize(matrix)
                matrix = quantize_matrix(weight, bits, seed=zlib.crc32(name.encode()), progress=advance)
                error = (dequantize(matrix) - weight).norm() / weight.norm().clamp(min=1e-30)
                report.append(QuantizedMatrix(name, bits, error.item()))
            tensors |= matrix_tensors(matrix, name)

    description = {
        "quant_method": "exl3",
        QUANTIZED_KEY: QUANTIZED_VERSION,
        "codebook": "mul1",
        **vars(rates),
    }
    save_checkpoint(
        dest,
        tensors,
        files | {"config.json": checkpoint.portable_document() | {"quantization_config": description}},
    )
    return report


def _rate_of(name: str, checkpoint: Checkpoint, rates: Rates) -> float | None:
    """None leaves a matrix as it is."""
    if name in checkpoint.layout.unquantized:
        return None
    return rates.head_bits if name == "head" else rates.expert_bits if ".experts." in name else rates.bits

"""Quantisation from start to finish. One matrix is in memory at a time, and goes to disk when it is done."""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...drafter.arguments import usable_device
from ...drafter.checkpoint.reading import Checkpoint
from ...drafter.checkpoint.saving import require_vacant
from ...drafter.model.config import QUANTIZED_KEY, QUANTIZED_VERSION
from ...drafter.model.layout import DRAFT_TO_TARGET
from ...exl3.backends.native.viterbi import nearest_states
from ...exl3.formats import Exl3Matrix, matrix_tensors
from ...exl3.formats.trellis import TILE, padded
from ...exl3.quantize.gpu_search import GpuSearch
from ...exl3.quantize.hessians import relative_error
from ...exl3.quantize.quantizer import Search, quantize_matrix
from ..progress import progress_bar
from .calibration import Calibration
from .rates import CODEBOOK, Rates
from .texts import open_texts
from .workspace import Workspace, open_workspace, workspace_folder

log = logging.getLogger("dspark.quantize")
_FEW_TEXTS = 16
_TOP_TOKENS = "markov_top_tokens.json"


@dataclass(frozen=True)
class Plan:
    rates: Rates
    calibration: Path | None  # a file of prompts, a trace, or a corpus folder
    calibration_count: int
    device: str | None


def quantize_checkpoint(checkpoint: Checkpoint, dest: Path, plan: Plan) -> dict[str, Any]:
    _require_apart(checkpoint, dest)
    require_vacant(dest)
    device = usable_device(plan.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rates = plan.rates.by_linear(checkpoint)
    texts = plan.calibration and open_texts(plan.calibration, plan.calibration_count, checkpoint, device)
    if texts and len(texts) < _FEW_TEXTS:
        log.warning("calibrating on only %d texts, which can be worse than on none", len(texts))
    files = _json_files(checkpoint, plan)
    search = _choose_search(device, set(rates.values()))
    job = {
        "source": _source_identity(checkpoint),
        "bits": plan.rates.resolved(),
        "calibration": texts.fingerprint if texts else None,
        "search": "cpu" if search is nearest_states else "exllamav3",
    }
    with open_workspace(dest, job, _outlines(checkpoint, rates)) as workspace:
        left = {name: bits for name, bits in rates.items() if name not in workspace.finished}
        if resumed := len(rates) - len(left):
            log.warning("resuming: %d of %d matrices are done", resumed, len(rates))
        _copy_the_rest(checkpoint, rates, workspace)
        calibration = Calibration(checkpoint, texts, device, workspace.calibration_folder) if texts else None
        sizes = checkpoint.layout.linears
        with progress_bar("Quantising", sum(sizes[name][0] * sizes[name][1] for name in left)) as advance:
            for name, bits in left.items():
                workspace.finish(*_quantize(checkpoint, name, bits, calibration, search, advance))
        workspace.publish(dest, files)
    return {
        "bytes": sum(path.stat().st_size for path in dest.iterdir()),
        "search": job["search"],
        "calibration_texts": len(texts) if texts else 0,
        "resumed": resumed,
        "matrices": [workspace.finished[name] for name in rates],
    }


def _quantize(
    checkpoint: Checkpoint,
    name: str,
    bits: float,
    calibration: Calibration | None,
    search: Search,
    advance: Callable[[int], None],
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The matrix's tensors and its report. They depend on no other matrix's, which makes resuming exact."""
    hessian = calibration.hessian(name) if calibration else None
    source, seed = checkpoint.matrix(name), zlib.crc32(name.encode())
    try:
        copy = quantize_matrix(
            source, bits, codebook=CODEBOOK, seed=seed, hessian=hessian, search=search, progress=advance
        )
    except ValueError as error:
        raise ValueError(f"can't quantise {name}: {error}") from None
    return matrix_tensors(copy, name), {
        "name": name,
        "component": checkpoint.layout.component_of(name),
        "bits": bits,
        "relative_error": relative_error(source, copy),
        "output_error": None if hessian is None else relative_error(source, copy, hessian),
    }


def _require_apart(checkpoint: Checkpoint, dest: Path) -> None:
    if checkpoint.folder.local is None:
        return
    source = checkpoint.folder.local.resolve()
    if dest.resolve().is_relative_to(source):
        raise ValueError(f"{dest} is or lies inside the source, {source}, where nothing is ever written")
    if source.is_relative_to(workspace_folder(dest)):
        raise ValueError(f"the source lies in {workspace_folder(dest)}, which is needed to work in; move it")


def _choose_search(device: torch.device, rates: set[float]) -> Search:
    if device.type == "cuda":
        try:
            return GpuSearch(device, rates, CODEBOOK)
        except ValueError as error:
            log.warning("searching on the CPU, which is much slower: %s", error)
    return nearest_states


def _source_identity(checkpoint: Checkpoint) -> str:
    """Its weights and their meaning, wherever it is kept."""
    config = checkpoint.config
    meaning = json.dumps([checkpoint.document, config.tap_layers, config.first_draft_row], sort_keys=True)
    return hashlib.sha256(f"{checkpoint.identity()} {meaning}".encode()).hexdigest()


def _json_files(checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
    document = checkpoint.portable_document()
    document["quantization_config"] = {
        "quant_method": "exl3",
        QUANTIZED_KEY: QUANTIZED_VERSION,
        "codebook": CODEBOOK,
        **plan.rates.resolved(),
        "calibrated": plan.calibration is not None,
    }
    frequent = checkpoint.folder.read_json(_TOP_TOKENS)
    return {"config.json": document} | ({} if frequent is None else {_TOP_TOKENS: frequent})


def _copied_tensors(checkpoint: Checkpoint) -> list[str]:
    """An embedding stays borrowed from the hub. One from a folder is copied, or the copy couldn't travel."""
    from_hub = not Path(checkpoint.target or "").is_absolute()
    names = [name for name in checkpoint.layout.tensors if not (from_hub and name in checkpoint.borrowed)]
    return names if checkpoint.target_ids() is None else [*names, DRAFT_TO_TARGET]


def _outlines(checkpoint: Checkpoint, rates: dict[str, float]) -> dict[str, Tensor]:
    outlines = {name: checkpoint.tensor_outline(name) for name in _copied_tensors(checkpoint)}
    for name, sizes in checkpoint.layout.linears.items():
        matrix = checkpoint.matrix_outline(name)
        if name in rates:
            k, n = map(padded, sizes)
            trellis = torch.empty(
                k // TILE, n // TILE, round(16 * rates[name]), dtype=torch.int16, device="meta"
            )
            suh, svh = (trellis.new_empty(size, dtype=torch.float16) for size in (k, n))
            matrix = Exl3Matrix(trellis, suh, svh, CODEBOOK, *sizes)
        outlines |= matrix_tensors(matrix, name)
    return outlines


def _copy_the_rest(checkpoint: Checkpoint, rates: dict[str, float], workspace: Workspace) -> None:
    for name in _copied_tensors(checkpoint):
        workspace.weights.write({name: checkpoint.tensor(name)})
    for name in checkpoint.layout.linears.keys() - rates.keys():
        workspace.weights.write(matrix_tensors(checkpoint.matrix(name), name))

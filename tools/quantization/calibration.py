"""Hessians from recorded inputs. Rows stay on disk, and one Hessian at a time is made of them."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...drafter.checkpoint.reading import Checkpoint
from ...drafter.checkpoint.saving import flush
from ...drafter.checks.real_text import Passage
from ...drafter.model.layout import EXPERT_MATRICES, Bank
from ..progress import progress_bar
from .recording import expert_activation, record_inputs
from .texts import Texts

# Both are in rows for each of a matrix's inputs.
_DOUBT = 0.5  # correlations are believed by half at this many rows: with few, they are mostly chance
_LAYER_WEIGHT = 0.5  # what a routed expert takes from its whole layer's rows, beside its own
_LAYER_SAMPLE = 4096


class Calibration:
    def __init__(self, checkpoint: Checkpoint, texts: Texts, device: torch.device, folder: Path) -> None:
        """Records into `folder`, unless an earlier run has."""
        self._checkpoint, self._folder = checkpoint, folder
        self._banks = {
            expert: (prefix, bank)
            for prefix, bank in checkpoint.layout.banks.items()
            for expert in (*bank.routed, bank.shared)
        }
        if not folder.exists():
            self._record(texts, device)

    def hessian(self, name: str) -> Tensor:
        """The weighted mean of x^T x over the linear's inputs."""
        k = self._checkpoint.layout.linears[name][0]
        expert, _, matrix = name.rpartition(".")
        if expert in self._banks:
            batches = self._expert_inputs(expert, *self._banks[expert], matrix == EXPERT_MATRICES[2], k)
        else:
            batches = ((call["x"].float(), torch.ones(len(call["x"]))) for call in self._calls(name))
        hessian, total, squares = torch.zeros(k, k), 0.0, 0.0
        for x, weights in batches:
            hessian.addmm_(x.T * weights, x)
            total, squares = total + float(weights.sum()), squares + float(weights.square().sum())
        rows, diagonal = total**2 / squares, hessian.diagonal() / total
        hessian.mul_(rows / (rows + _DOUBT * k) / total).diagonal().copy_(diagonal)
        return hessian

    def _expert_inputs(
        self, expert: str, prefix: str, bank: Bank, is_last: bool, k: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and their weights. An expert that was seldom or never chosen leans on its layer's rows."""
        routings = [(call["ids"], call["weights"]) for call in self._calls(prefix, rows=False)]
        ids, shares = (torch.cat(field) for field in zip(*routings, strict=True))
        weights = torch.ones(len(ids))
        if expert != bank.shared:
            chosen = (shares * (ids == bank.routed.index(expert))).sum(1)
            weights = chosen.square() / shares.square().mean().clamp(min=1e-30)
            sample = weights[:: -(-len(weights) // _LAYER_SAMPLE)]
            sample += _LAYER_WEIGHT * k / len(sample)
        by_call = weights.split([len(routed) for routed, _ in routings])
        for call, row_weights in zip(self._calls(prefix), by_call, strict=True):
            if (used := row_weights > 0).any():
                x = call["x"][used].float()
                if is_last:
                    x = expert_activation(self._checkpoint, expert, x, bank.swiglu_limit)
                yield x, row_weights[used]

    def _calls(self, name: str, *, rows: bool = True) -> Iterator[dict[str, Tensor]]:
        """A file at a time, the fields of all its calls to a linear or a bank."""
        for path in sorted(self._folder.glob("inputs-*.safetensors")):
            fields: dict[str, list[Tensor]] = {}
            try:
                with safe_open(path, "pt") as file:
                    for key in sorted(file.keys()):
                        _, field, *names = key.split()
                        if name in names and (rows or field != "x"):
                            fields.setdefault(field, []).append(file.get_tensor(key))
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is damaged ({error}); delete {self._folder} and run again"
                ) from None
            yield {field: torch.cat(parts) for field, parts in fields.items()}

    def _record(self, texts: Texts, device: torch.device) -> None:
        unfinished = self._folder.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        with progress_bar("Calibrating", len(texts)) as advance:

            def counted() -> Iterator[Passage]:
                for text in texts:
                    yield text
                    advance(1)

            try:
                record_inputs(self._checkpoint, counted(), device, unfinished)
            except torch.OutOfMemoryError:
                raise ValueError(f"calibration ran out of memory on {device}; try --device cpu") from None
            except SafetensorError as error:
                raise OSError(f"can't write the calibration rows in {unfinished}: {error}") from None
        for path in unfinished.iterdir():
            flush(path)
        unfinished.replace(self._folder)

"""Runs the source drafter on calibration texts, and writes every linear's inputs to disk.

A file holds the calls of a few texts, under keys of the form "CALL FIELD NAME...". The field `x` is the input
of the named linears or expert bank; a bank also has `ids` and `weights`.
"""

from collections.abc import Iterable, Sequence
from itertools import count, islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import silu

from ...drafter.checkpoint.reading import Checkpoint
from ...drafter.checks.real_text import Passage
from ...drafter.families.recognition import build_model
from ...drafter.model.base import Model
from ...drafter.model.config import Config
from ...drafter.model.layout import EXPERT_MATRICES, slice_names
from ...drafter.model.parts import LoadedParts, Product, read_groups
from ...exl3.backends.reference import ReferenceBackend
from ...fused.ops import REFERENCE_OPS
from ...fused.types import Context

_TEXTS_AT_ONCE = 8
_ANCHORS_PER_TEXT = 32
_WINDOW_VALUES_AT_ONCE = 1 << 26  # the reference attention copies the window for each anchor


def record_inputs(
    checkpoint: Checkpoint, texts: Iterable[Passage], device: torch.device, folder: Path
) -> None:
    parts, remaining = _RecordingParts(checkpoint, device), iter(texts)
    model = build_model(checkpoint.config, parts, "none")
    for index in count():
        if not (group := list(islice(remaining, _TEXTS_AT_ONCE))):
            return
        with torch.no_grad():
            for normed in _draft(model, checkpoint.config, group, device):
                parts.note([checkpoint.layout.head], x=normed)
        save_file(parts.calls, folder / f"inputs-{index:05}.safetensors")
        parts.calls = {}


def multiply(checkpoint: Checkpoint, name: str, x: Tensor) -> Tensor:
    """In fp32. The matrix is read for this call alone."""
    return ReferenceBackend(x.device, torch.float32).linear([checkpoint.matrix(name)])(x)


def expert_activation(checkpoint: Checkpoint, expert: str, x: Tensor, limit: float) -> Tensor:
    """The input of an expert's last matrix."""
    gate, up = (multiply(checkpoint, f"{expert}.{matrix}", x) for matrix in EXPERT_MATRICES[:2])
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def _draft(model: Model, config: Config, texts: Sequence[Passage], device: torch.device) -> Iterable[Tensor]:
    """Drafts at anchors spread over each answer, and yields the head's inputs."""
    lengths = torch.tensor([len(text.taps) for text in texts], device=device)
    # The ring holds whole texts, so that all their anchors can run at once. Starts then make the window.
    ring = torch.zeros(config.stages, len(texts), int(lengths.max()), config.ring_width, device=device)
    positions = torch.cat([torch.arange(len(text.taps), device=device) for text in texts])
    taps = torch.cat([text.taps for text in texts]).to(device, torch.float32)
    model.insert(ring, torch.repeat_interleave(lengths), positions, taps)

    requests = []
    for slot, text in enumerate(texts):
        answer = range(text.prompt_length, len(text.tokens))
        stride = -(-len(answer) // _ANCHORS_PER_TEXT)
        requests += [(slot, position - 1, int(text.tokens[position])) for position in answer[::stride]]
    last_position = torch.tensor([config.max_positions - 1], device=device)
    depth, at_once = config.block_size, max(1, _WINDOW_VALUES_AT_ONCE // ring[0, 0].numel())
    for batch in torch.tensor(requests, device=device).split(at_once):
        slots, lasts, anchors = batch.unbind(1)
        context = Context(slots, (lasts + 1 - config.window).clamp(min=0), lasts)
        n_out = depth - config.first_draft_row
        yield model.run_block(ring, context, model.embed(anchors), last_position, depth, n_out)[1]


class _RecordingParts:
    """Products that note their inputs, and hold no matrix between calls."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.ops, self.device, self.dtype = REFERENCE_OPS, device, torch.float32
        self._backend = ReferenceBackend(device, self.dtype)
        small = LoadedParts(checkpoint, self._backend, self.ops, device, self.dtype)
        self.tensor, self.table, self.target_ids = small.tensor, small.table, small.target_ids
        self.markov_head, self.markov_bias = small.markov_head, small.markov_bias
        self.embedding = small.embedding
        self._checkpoint = checkpoint
        self.calls: dict[str, Tensor] = {}

    def note(self, names: Sequence[str], x: Tensor, **routing: Tensor) -> None:
        if not x.isfinite().all():
            raise ValueError(f"calibration gave {names[0]} inputs of NaN or infinity; are the taps sound?")
        call = len(self.calls)
        for field, value in (routing | {"x": x.bfloat16()}).items():
            self.calls[" ".join([f"{call:06}", field, *names])] = value.cpu().contiguous()

    def linear(self, *names: str, wide_sums: bool = False) -> Product:
        def product(x: Tensor) -> Tensor:
            y = torch.cat([multiply(self._checkpoint, name, x) for name in names], 1)
            if self._checkpoint.layout.component_of(names[0]) == "tap projection":
                # A norm follows, so an attention sink's huge taps must count no more than any other row.
                x = x / y.norm(dim=1, keepdim=True).clamp(min=1e-20)
            self.note(names, x)
            return y

        return product

    def grouped_linear(self, name: str, groups: int) -> Product:
        def product(x: Tensor) -> Tensor:
            if name in self._checkpoint.layout.linears:
                self.note([name], x.reshape(len(x) * groups, -1))  # one matrix has one Hessian
            else:
                for part, inputs in zip(slice_names(name, groups), x.chunk(groups, 1), strict=True):
                    self.note([part], inputs)
            return self._backend.grouped_linear(read_groups(self._checkpoint, name, groups))(x)

        return product

    def expert_bank(self, prefix: str) -> Product:
        checkpoint = self._checkpoint
        routed, shared, limit = checkpoint.layout.banks[prefix]

        def run(expert: str, x: Tensor) -> Tensor:
            inner = expert_activation(checkpoint, expert, x, limit)
            return multiply(checkpoint, f"{expert}.{EXPERT_MATRICES[2]}", inner)

        def bank(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            self.note([prefix], x, ids=ids, weights=weights)
            out = run(shared, x)
            for expert in ids.unique().tolist():
                rows, choices = torch.where(ids == expert)
                out[rows] += weights[rows, choices, None] * run(routed[expert], x[rows])
            return out

        return bank

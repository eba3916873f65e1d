"""The serving model, built from trainable parts. This is what the families' students share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...drafter.families.recognition import layout_of
from ...drafter.model.base import Model
from ...drafter.model.config import Config
from ...drafter.model.layout import DRAFT_TO_TARGET
from ...drafter.model.parts import Product
from ...fused.ops import Ops
from ...fused.types import Context
from .examples import Batch

_FROM_FEATURES = ".from_features"


class Student(ABC):
    """Holds fp32 parameters under the checkpoint's names, and serves them to the model as its parts."""

    ops: Ops
    _TAP_PROJECTION: ClassVar[str]
    _WRITERS: ClassVar[tuple[str, ...]]  # the endings of the linears that add to the residual

    def __init__(
        self, config: Config, embedding: Tensor, head: Tensor, target_ids: Tensor, tap_rms: Tensor
    ) -> None:
        """`embedding` and `head` (cut to `target_ids`) are the target's, and stay frozen."""
        self.config, self.device, self.dtype = config, embedding.device, embedding.dtype
        self._embedding, self._target_ids = embedding, target_ids
        self._head = head - head.mean(0)  # the same drafts, and less for the quantiser to code
        self._draft_ids = torch.full_like(embedding[:, 0], -1, dtype=torch.int64)
        self._draft_ids[target_ids] = torch.arange(len(target_ids), device=self.device)
        features = embedding[target_ids].float() - embedding[target_ids].float().mean(0)
        self._token_features = (features / features.std()).to(self.dtype)
        layout = layout_of(config)
        assert layout.markov
        self._head_name, self._markov = layout.head, layout.markov
        self.tables = layout.markov.embedding, layout.markov.projection

        # Fixed factors that let every parameter work near unit scale. They are folded in on export.
        self._writers = [f"{name}.weight" for name in layout.linears if name.endswith(self._WRITERS)]
        self._factors = dict.fromkeys(self._writers, embedding.float().std())
        self._factors[f"{self._TAP_PROJECTION}.weight"] = 1 / tap_rms.to(self.device)

        shapes = layout.tensors | {f"{name}.weight": size[::-1] for name, size in layout.linears.items()}
        del shapes[layout.embedding], shapes[f"{layout.head}.weight"]
        for table in self.tables:
            shapes[table] = (len(target_ids), config.markov_rank)
            shapes[table + _FROM_FEATURES] = (config.markov_rank, config.hidden_size)
        self.parameters = {
            name: self._initial(name, shape).to(self.device).requires_grad_()
            for name, shape in shapes.items()
        }

    def tensor(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return parameter * self._factors[name] if name in self._factors else parameter

    def table(self, name: str) -> Tensor:
        raise TypeError("only a vanilla Markov head can be trained")

    def embedding(self) -> Tensor:
        return self._embedding

    def linear(self, *names: str, wide_sums: bool = False) -> Product:
        frozen = names == (self._head_name,)
        return lambda x: linear(x, self._head if frozen else self._joined(names, 0)).float()

    def grouped_linear(self, name: str, groups: int) -> Product:
        raise TypeError(f"the {self.config.family} family has no grouped linears")

    def expert_bank(self, prefix: str) -> Product:
        raise TypeError(f"the {self.config.family} family has no experts")

    def markov_head(self) -> Callable[..., None]:
        return _teacher_forced_only

    def markov_bias(self) -> Product:
        return _teacher_forced_only

    def target_ids(self) -> Tensor:
        return self._target_ids

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits [B, depth, draft vocabulary] and confidence logits [B, depth]."""
        (texts, window, _), depth, markov = batch.taps.shape, batch.known.shape[1], self._markov
        positions = torch.arange(window, device=self.device).repeat(texts)
        model, rows = self._model_and_context(batch.taps.flatten(0, 1).to(self.dtype), positions)
        ring = rows.unflatten(1, (texts, window)).contiguous()
        slots = torch.arange(texts, device=self.device).repeat_interleave(len(batch.lasts) // texts)
        context = Context(slots, torch.zeros_like(slots), batch.lasts)
        no_clamp = torch.full_like(slots[:1], window + depth)
        hidden, normed = model.run_block(
            ring, context, model.embed(batch.tokens[:, 0]), no_clamp, depth, depth
        )

        before = self._draft_ids[batch.tokens[:, :-1].flatten()]
        embedded = self._markov_rows(markov.embedding, before) * (before >= 0)[:, None]
        bias = linear(embedded, self._markov_rows(markov.projection, slice(None)))
        features = torch.cat([hidden, embedded], 1).detach().float()  # confidence must not cost acceptance
        assert markov.confidence
        confidence = features @ self.tensor(markov.confidence)[0]
        if markov.confidence_bias:
            confidence = confidence + self.tensor(markov.confidence_bias)
        return (linear(normed, self._head) + bias).unflatten(0, (-1, depth)), confidence.view(-1, depth)

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """-1 for tokens outside the draft vocabulary."""
        return self._draft_ids[tokens]

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        tensors = {name: self.tensor(name) for name in self.parameters if not name.endswith(_FROM_FEATURES)}
        tensors |= {table: self._markov_rows(table, slice(None)) for table in self.tables}
        tensors[f"{self._head_name}.weight"] = self._head
        stored = {
            name: t.to("cpu", torch.bfloat16 if t.ndim == 2 else torch.float32) for name, t in tensors.items()
        }
        return stored | {DRAFT_TO_TARGET: self._target_ids.cpu() - torch.arange(len(self._target_ids))}

    @abstractmethod
    def _model_and_context(self, taps: Tensor, positions: Tensor) -> tuple[Model, Tensor]:
        """The model, and the rows [stages, positions, ring width] that its `insert` would store."""

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        starts_silent = (*self._writers, *self._markov, self._markov.projection + _FROM_FEATURES)
        if len(shape) == 1 or name in starts_silent:
            return torch.zeros(shape)
        return torch.randn(shape) * (0.3 if name.endswith(_FROM_FEATURES) else 1) / shape[1] ** 0.5

    def _joined(self, names: tuple[str, ...], dim: int) -> Tensor:
        return torch.cat([self.tensor(f"{name}.weight").to(self.dtype) for name in names], dim)

    def _markov_rows(self, table: str, draft_ids: Tensor | slice) -> Tensor:
        """A table plus a map of the target's embedding, which gives rare tokens a sensible row."""
        mapped = linear(self._token_features[draft_ids], self.tensor(table + _FROM_FEATURES).to(self.dtype))
        return mapped + self.tensor(table)[draft_ids].to(self.dtype)


def _teacher_forced_only(*args: Tensor) -> NoReturn:
    raise TypeError("a student doesn't draft: `forward` applies its Markov head to the true tokens")

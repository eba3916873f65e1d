"""The serving model, built from trainable parts."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ...drafter._deepseek.config import DeepSeekConfig
from ...drafter._deepseek.layout import EMBEDDING, deepseek_layout, expert_names
from ...drafter._deepseek.model import DeepSeekModel
from ...drafter._layout import DRAFT_TO_TARGET, EXPERT_MATRICES
from ...drafter._parts import Product
from ...fused._ops import REFERENCE_OPS
from ...fused._reference.kv import kv_rows, rotate
from ...fused._types import Context
from ._examples import Batch


def attend_by_text(
    queries: Tensor,
    block_kv: Tensor,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    frequencies: Tensor,
    sinks: Tensor,
) -> Tensor:
    """The `attend` op for texts that fit the window and have equally many anchors, in slot order.

    The reference copies the window for each anchor. Here a text's anchors share one product.
    """
    (texts, window, width), anchors = ring.shape, len(context.lasts)
    rotated = rotate(queries.to(ring.dtype).unflatten(1, (-1, width)), positions, frequencies) * width**-0.5
    block = block_kv.view(anchors, -1, width)
    seen = torch.arange(window, device=ring.device) <= context.lasts[:, None, None]
    past = (rotated.view(texts, -1, width) @ ring.transpose(1, 2)).view(anchors, -1, window)
    own = rotated.view(anchors, -1, width) @ block.transpose(1, 2)
    sink = sinks.repeat(len(queries)).view(anchors, -1, 1)
    weights = torch.cat([torch.where(seen, past, -torch.inf), own, sink], 2).softmax(2).to(ring.dtype)
    out = (weights[:, :, :window].reshape(texts, -1, window) @ ring).view_as(rotated)
    out = out + (weights[:, :, window:-1] @ block).view_as(rotated)
    return rotate(out, -positions, frequencies).flatten(1)


class Student:
    """Holds fp32 parameters under the checkpoint's names, and serves them to the model as its parts."""

    ops = replace(REFERENCE_OPS, attend=attend_by_text)

    def __init__(
        self, config: DeepSeekConfig, embedding: Tensor, head: Tensor, target_ids: Tensor, tap_rms: Tensor
    ) -> None:
        """`embedding` and `head` (cut to `target_ids`) are the target's, and stay frozen."""
        self.config, self.device, self.dtype = config, embedding.device, embedding.dtype
        self._embedding, self._target_ids = embedding, target_ids
        self._head = head - head.mean(0)  # the same drafts, and less for the quantiser to code
        self._draft_ids = torch.full_like(embedding[:, 0], -1, dtype=torch.int64)
        self._draft_ids[target_ids] = torch.arange(len(target_ids), device=self.device)
        features = embedding[target_ids].float() - embedding[target_ids].float().mean(0)
        self._token_features = (features / features.std()).to(self.dtype)
        self._last = f"mtp.{config.stages - 1}"

        # Fixed factors that let every parameter work near unit scale. They are folded in on export.
        layout = deepseek_layout(config)
        writers = (name for name in layout.linears if name.endswith(("wo_b", "w2")))
        self._factors = {f"{name}.weight": embedding.float().std() for name in writers}
        self._factors["mtp.0.main_proj.weight"] = 1 / tap_rms.to(self.device)

        shapes = layout.tensors | {f"{name}.weight": size[::-1] for name, size in layout.linears.items()}
        del shapes[EMBEDDING], shapes["head.weight"]
        for side in ("embed", "head"):
            shapes[f"{self._last}.markov_head.{side}.from_features"] = (
                config.markov_rank,
                config.hidden_size,
            )
        self.parameters = {
            name: _initial(name, shape, config).to(self.device).requires_grad_()
            for name, shape in shapes.items()
        }

    def tensor(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return parameter * self._factors[name] if name in self._factors else parameter

    def table(self, name: str) -> Tensor:
        return self._embedding

    def linear(self, *names: str, wide_sums: bool = False) -> Product:
        return lambda x: linear(x, self._head if names == ("head",) else self._joined(names, 0)).float()

    def grouped_linear(self, name: str, groups: int) -> Product:
        def product(x: Tensor) -> Tensor:
            pairs = zip(x.chunk(groups, 1), self._joined((name,), 0).chunk(groups), strict=True)
            return torch.cat([linear(part, weight) for part, weight in pairs], 1)

        return product

    def expert_bank(self, prefix: str) -> Product:
        """With so few experts, running them all and weighting most by zero beats dispatching."""
        experts, limit = expert_names(prefix, self.config), self.config.swiglu_limit
        gates, ups, downs = (tuple(f"{expert}.{matrix}" for expert in experts) for matrix in EXPERT_MATRICES)

        def bank(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            shares = weights.new_zeros(len(x), len(experts) - 1).scatter(1, expert_ids, weights)
            shares = torch.nn.functional.pad(shares, (0, 1), value=1.0).to(x.dtype)
            gate, up = linear(x, self._joined(gates, 0)), linear(x, self._joined(ups, 0))
            inner = (silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).view(len(x), len(experts), -1)
            return linear((inner * shares[:, :, None]).flatten(1), self._joined(downs, 1))

        return bank

    def markov_head(self) -> Callable[..., None]:
        return _teacher_forced_only

    def markov_bias(self) -> Product:
        return _teacher_forced_only

    def target_ids(self) -> Tensor:
        return self._target_ids

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits [B, depth, draft vocabulary] and confidence logits [B, depth]."""
        config, (texts, window, _), depth = self.config, batch.taps.shape, batch.known.shape[1]
        model = DeepSeekModel(config, self, "none")
        kv = model.context_kv(model.main_x(batch.taps.flatten(0, 1).to(self.dtype)))
        positions = torch.arange(window, device=self.device).repeat(texts)
        rows = kv_rows(
            kv.unflatten(1, (config.stages, -1)), model.context_norm, model.record, positions, self.dtype
        )
        ring = rows.transpose(0, 1).unflatten(1, (texts, window)).contiguous()
        slots = torch.arange(texts, device=self.device).repeat_interleave(len(batch.lasts) // texts)
        context = Context(slots, torch.zeros_like(slots), batch.lasts)
        no_clamp = torch.full_like(slots[:1], window + depth)
        hidden, normed = model.run_block(ring, context, batch.tokens[:, 0], no_clamp, depth, depth)

        before = self._draft_ids[batch.tokens[:, :-1].flatten()]
        embedded = self._markov_rows("embed", before) * (before >= 0)[:, None]
        logits = linear(normed, self._head) + linear(embedded, self._markov_rows("head", slice(None)))
        features = torch.cat([hidden, embedded], 1).detach().float()  # confidence must not cost acceptance
        confidence = features @ self.tensor(f"{self._last}.confidence_head.proj.weight")[0]
        return logits.unflatten(0, (-1, depth)), confidence.view(-1, depth)

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """-1 for tokens outside the draft vocabulary."""
        return self._draft_ids[tokens]

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        tensors = {name: self.tensor(name) for name in self.parameters if not name.endswith("from_features")}
        for side in ("embed", "head"):
            tensors[f"{self._last}.markov_head.{side}.weight"] = self._markov_rows(side, slice(None))
        tensors["head.weight"] = self._head
        stored = {
            name: t.to("cpu", torch.bfloat16 if t.ndim == 2 else torch.float32) for name, t in tensors.items()
        }
        return stored | {DRAFT_TO_TARGET: self._target_ids.cpu() - torch.arange(len(self._target_ids))}

    def _joined(self, names: tuple[str, ...], dim: int) -> Tensor:
        return torch.cat([self.tensor(f"{name}.weight").to(self.dtype) for name in names], dim)

    def _markov_rows(self, side: str, draft_ids: Tensor | slice) -> Tensor:
        """A table plus a map of the target's embedding, which gives rare tokens a sensible row."""
        name = f"{self._last}.markov_head.{side}"
        mapped = linear(self._token_features[draft_ids], self.tensor(f"{name}.from_features").to(self.dtype))
        return mapped + self.tensor(f"{name}.weight")[draft_ids].to(self.dtype)


def _teacher_forced_only(*args: Tensor) -> NoReturn:
    raise TypeError("a student doesn't draft: `forward` applies its Markov head to the true tokens")


def _initial(name: str, shape: tuple[int, ...], config: DeepSeekConfig) -> Tensor:
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    if name.endswith("_scale"):
        return torch.full(shape, 0.2)
    if name.endswith("_base"):  # streams start apart, each mostly keeping to itself
        copies = config.stream_copies
        return torch.cat([0.5 * torch.randn(2 * copies), 3 * torch.eye(copies).flatten()])
    starts_silent = (
        "wo_b.weight",
        "w2.weight",
        "embed.weight",
        "head.weight",
        "head.from_features",
        "proj.weight",
    )
    if len(shape) == 1 or (name.endswith(starts_silent) and "main_proj" not in name):
        return torch.zeros(shape)
    return torch.randn(shape) * (0.3 if "from_features" in name else 1) / shape[1] ** 0.5

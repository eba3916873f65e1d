"""A student with V4.1's architecture."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ...drafter.families.deepseek.config import DeepSeekConfig
from ...drafter.families.deepseek.layout import expert_names
from ...drafter.families.deepseek.model import DeepSeekModel
from ...drafter.model.base import Model
from ...drafter.model.layout import EXPERT_MATRICES
from ...drafter.model.parts import Product
from ...fused.ops import REFERENCE_OPS
from ...fused.reference.kv import kv_rows, rotate
from ...fused.types import Context
from .student import Student


def attend_by_text(
    queries: Tensor,
    block_kv: Tensor,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    frequencies: Tensor,
    sinks: Tensor,
    query_eps: None,
) -> Tensor:
    """The `attend` op for texts that fit the window and have equally many anchors, in slot order.

    The reference copies the window for each anchor. Here a text's anchors share one product.
    A student is a V4.1 drafter, whose query heads have no norm.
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


class DeepSeekStudent(Student):
    config: DeepSeekConfig
    ops = REFERENCE_OPS.replacing(attend=attend_by_text)
    _TAP_PROJECTION, _WRITERS = "mtp.0.main_proj", ("wo_b", "w2")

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

    def _model_and_context(self, taps: Tensor, positions: Tensor) -> tuple[Model, Tensor]:
        model = DeepSeekModel(self.config, self, "none")
        kv = model.context_kv(model.main_x(taps)).unflatten(1, (self.config.stages, -1))
        return model, kv_rows(kv, model.context_norm, model.record, positions, self.dtype).transpose(0, 1)

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("_scale"):
            return torch.full(shape, 0.2)
        if name.endswith("_base"):  # streams start apart, each mostly keeping to itself
            copies = self.config.stream_copies
            return torch.cat([0.5 * torch.randn(2 * copies), 3 * torch.eye(copies).flatten()])
        return super()._initial(name, shape)

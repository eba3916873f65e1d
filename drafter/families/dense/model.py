"""The maths of the dense drafter: Qwen3's layers, with keys and values from the taps as well as the block."""

import torch
from torch import Tensor

from ....fused.types import Context, KvFormat, Norm
from ...model.base import Model, Observer, unobserved
from ...model.heads import Affine, FusedPicker, Picker, StatefulMarkov, StepwisePicker
from ...model.parts import Parts
from .config import DenseConfig
from .layout import CONFIDENCE, HEAD, MARKOV_EMBEDDING, MARKOV_MIXERS, MARKOV_PROJECTION
from .self_attention import SelfAttention


class _Layer:
    def __init__(self, index: int, config: DenseConfig, parts: Parts) -> None:
        prefix = f"layers.{index}"

        def norm(name: str) -> Norm:
            return Norm(parts.tensor(f"{prefix}.{name}.weight"), config.norm_eps)

        self.attention_norm, self.mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self.attention = SelfAttention(index, config, parts)
        self.gate_and_up = parts.linear(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down = parts.linear(f"{prefix}.mlp.down_proj")


class DenseModel(Model):
    def __init__(self, config: DenseConfig, parts: Parts, kv_format: KvFormat) -> None:
        super().__init__(parts, HEAD, "fc", Norm(parts.tensor("hidden_norm.weight"), config.norm_eps))
        self._config = config
        self.embedding = parts.embedding()
        self._noise_row = self.embed(torch.tensor([config.noise_token]))[0]
        self.layers = [_Layer(index, config, parts) for index in range(config.stages)]
        self._final_norm = Norm(parts.tensor("norm.weight"), config.norm_eps)
        self.picker = _picker(config, parts)

    def insert(self, ring: Tensor, slots: Tensor, positions: Tensor, taps: Tensor) -> None:
        x = self.main_x(taps, [reader for layer in self.layers for reader in layer.attention.context_readers])
        for layer, layer_ring in zip(self.layers, ring, strict=True):
            layer.attention.store(x, layer_ring, slots, positions)

    def run_block(
        self,
        ring: Tensor,
        context: Context,
        anchor_rows: Tensor,
        last_position: Tensor,
        depth: int,
        n_out: int,
        observe: Observer = unobserved,
    ) -> tuple[Tensor, Tensor]:
        config, ops = self._config, self._ops
        norms = [*(layer.attention_norm for layer in self.layers), self._final_norm]
        readers = [*(layer.attention.block_readers for layer in self.layers), []]
        residual, x, positions = ops.embed_block(
            anchor_rows,
            self._noise_row,
            context.lasts,
            last_position,
            depth,
            norms[0],
            self._dtype,
            readers[0],
        )
        for index, (layer, layer_ring) in enumerate(zip(self.layers, ring, strict=True)):
            attended = layer.attention(x, layer_ring, context, positions)
            residual, x = ops.add_and_norm(residual, attended, None, layer.mlp_norm, [layer.gate_and_up])
            inner, scales = ops.swiglu(layer.gate_and_up(x), self._dtype, [layer.down])
            output = layer.down(inner)
            residual, x = ops.add_and_norm(residual, output, scales, norms[index + 1], readers[index + 1])
            if observe is not unobserved:
                observe(f"stage{index}.attn_out", attended)
                observe(f"stage{index}.ffn_out", output * scales[:, None])
        first = config.first_draft_row
        normed = x.unflatten(0, (-1, depth))[:, first : first + n_out].flatten(0, 1).contiguous()
        return normed, normed


def _picker(config: DenseConfig, parts: Parts) -> Picker:
    kind = config.markov_kind
    if kind == "vanilla":
        return FusedPicker(parts, confidence_head=config.confidence_head)

    def affine(name: str) -> Affine:
        return Affine(parts.linear(name), parts.tensor(f"{name}.bias"))

    markov = None
    if kind != "none":
        embedding, projection = parts.table(MARKOV_EMBEDDING), parts.linear(MARKOV_PROJECTION)
        markov = StatefulMarkov(kind, embedding, affine(MARKOV_MIXERS[kind]), projection)
    confidence = affine(CONFIDENCE) if config.confidence_head else None
    return StepwisePicker(
        markov, confidence, config.confidence_reads_markov, parts.target_ids(), parts.ops.sample_draft
    )

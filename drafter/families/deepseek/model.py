"""The maths of DeepSeek's drafters: hyper-connected streams, block attention and a mixture of experts."""

import torch
from torch import Tensor

from ....fused.types import Context, KvFormat, KvRecord, MixSite, Norm
from ...model.base import Model, Observer, Paged, unobserved
from ...model.heads import FusedPicker
from ...model.parts import Parts
from .config import DeepSeekConfig
from .layout import HEAD


def _site(name: str, config: DeepSeekConfig, parts: Parts) -> MixSite:
    fn, base, scale = (parts.tensor(f"{name}_{part}") for part in ("fn", "base", "scale"))
    return MixSite(fn, base, scale, config.sinkhorn_iterations, config.mix_floor)


class _Stage:
    """One attention sublayer and one mixture of experts."""

    def __init__(self, index: int, config: DeepSeekConfig, parts: Parts, record: KvRecord) -> None:
        prefix = f"mtp.{index}"
        self._label, self._config, self._record = f"stage{index}", config, record
        self._ops, self._dtype = parts.ops, parts.dtype

        def norm(name: str) -> Norm:
            return Norm(parts.tensor(f"{prefix}.{name}.weight"), config.norm_eps)

        def entry(sublayer: str) -> tuple[MixSite, Norm, bool]:
            return (
                _site(f"{prefix}.hc_{sublayer}", config, parts),
                norm(f"{sublayer}_norm"),
                config.carries_pre,
            )

        self._query_and_kv = parts.linear(f"{prefix}.attn.wq_a", f"{prefix}.attn.wkv")
        self.attention_entry = *entry("attn"), [self._query_and_kv]
        self._latent_norms = norm("attn.q_norm"), norm("attn.kv_norm")
        self._queries = parts.linear(f"{prefix}.attn.wq_b")
        query_eps = config.norm_eps if config.norms_query_heads else None
        self._attention = record.frequencies, parts.tensor(f"{prefix}.attn.attn_sink"), query_eps
        self._reduce_groups = parts.grouped_linear(f"{prefix}.attn.wo_a", config.output_groups)
        self._output = parts.linear(f"{prefix}.attn.wo_b")

        self.experts_entry = entry("ffn")
        self._router = parts.linear(f"{prefix}.ffn.gate")
        self._router_bias = parts.tensor(f"{prefix}.ffn.gate.bias")
        self._experts = parts.expert_bank(f"{prefix}.ffn")

    def attention(
        self, x: Tensor, ring: Tensor, context: Context, positions: Tensor, observe: Observer
    ) -> Tensor:
        latent, block_kv = self._ops.split_query_and_kv(
            self._query_and_kv(x), *self._latent_norms, self._record, positions, self._dtype, [self._queries]
        )
        heads = self._ops.attend(self._queries(latent), block_kv, ring, context, positions, *self._attention)
        output = self._output(self._reduce_groups(heads))
        observe(f"{self._label}.attn_out", output)
        return output

    def experts(self, x: Tensor, observe: Observer) -> Tensor:
        config = self._config
        routing = self._router_bias, config.top_k, config.routed_scale
        ids, weights = self._ops.route(self._router(x), *routing, self._experts, x)
        output = self._experts(x, ids, weights)
        for name, value in (("ffn_in", x), ("experts", ids), ("route_w", weights), ("ffn_out", output)):
            observe(f"{self._label}.{name}", value)
        return output


class DeepSeekModel(Model):
    """A ring row is one vector, which is key and value for all heads."""

    def __init__(self, config: DeepSeekConfig, parts: Parts, kv_format: KvFormat) -> None:
        tap_norm = Norm(parts.tensor("mtp.0.main_norm.weight"), config.norm_eps)
        super().__init__(parts, HEAD, "mtp.0.main_proj", tap_norm)
        self._config, pairs = config, config.rotary_channels // 2
        frequencies = config.rope_theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        self.record = KvRecord(frequencies.to(parts.device, torch.float32), kv_format)

        prefixes = [f"mtp.{index}" for index in range(config.stages)]
        self.context_kv = parts.linear(*(f"{prefix}.attn.wkv" for prefix in prefixes))
        gains = torch.stack([parts.tensor(f"{prefix}.attn.kv_norm.weight") for prefix in prefixes])
        self.context_norm = Norm(gains, config.norm_eps)

        self.embedding = parts.embedding()
        self._noise_row = self.embed(torch.tensor([config.noise_token]))[0]
        self._stages = [_Stage(index, config, parts, self.record) for index in range(config.stages)]
        self._final_site = None if config.carries_pre else _site(f"{prefixes[-1]}.hc_head", config, parts)
        self._final_norm = Norm(parts.tensor(f"{prefixes[-1]}.norm.weight"), config.norm_eps)
        self.picker = FusedPicker(parts)

    def insert(
        self, ring: Tensor, slots: Tensor, positions: Tensor, taps: Tensor, paged: Paged | None = None
    ) -> None:
        kv = self.context_kv(self.main_x(taps, [self.context_kv]))
        self._ops.store_context(kv, self.context_norm, self.record, ring, slots, positions)

    def run_block(
        self,
        ring: Tensor,
        context: Context,
        anchor_rows: Tensor,
        last_position: Tensor,
        depth: int,
        n_out: int,
        observe: Observer = unobserved,
        paged: Paged | None = None,
    ) -> tuple[Tensor, Tensor]:
        config, ops = self._config, self._ops
        streams, output, positions = ops.open_block(
            anchor_rows,
            self._noise_row,
            context.lasts,
            last_position,
            depth,
            config.stream_copies,
            self._dtype,
        )
        for stage, stage_ring in zip(self._stages, ring, strict=True):
            streams, x = ops.enter_sublayer(streams, output, *stage.attention_entry)
            output = stage.attention(x, stage_ring, context, positions, observe)
            streams, x = ops.enter_sublayer(streams, output, *stage.experts_entry)
            output = stage.experts(x, observe)
        return ops.close_block(streams, output, self._final_norm, depth, n_out, self._final_site, [self.head])

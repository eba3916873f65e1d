"""The small drafter's shape, and how its student is set up from a target and a corpus."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...drafter.checks.synthetic import V41_FLASH
from ...drafter.families.deepseek import config as deepseek
from ...drafter.families.dense import config as dense
from ...drafter.families.dense.attention import AttentionSpec
from ...drafter.families.dense.rotary import plain_rotary
from ...drafter.model.config import Config
from .deepseek_student import DeepSeekStudent
from .dense_student import DenseStudent
from .examples import Example
from .student import Student

_DRAFT_VOCAB_SIZE = 8192
_STAGES, _WINDOW, _ROPE_THETA = 2, 256, 1000.0
_TEXTS_FOR_TAP_STATISTICS = 256


def default_tap_layers(layers: int) -> tuple[int, ...]:
    """An early tap says which token a row is, which copying needs. Late ones say what comes next."""
    return tuple(sorted({min(round(share * layers), layers - 1) for share in (0.07, 0.47, 0.77, 1)}))


def small_config(family: str, target: str, model: Any, tap_layers: Sequence[int]) -> Config:
    """A size that trains on a CPU: 13 to 15 million weights in its linears, for a hidden size of 576."""
    embedding = model.get_input_embeddings().weight
    draft_vocab_size = min(_DRAFT_VOCAB_SIZE, len(embedding))
    shared: dict[str, Any] = {
        "vocab_size": len(embedding),
        "hidden_size": embedding.shape[1],
        "target_layers": model.config.num_hidden_layers,
        "tap_layers": tuple(tap_layers),
        "max_positions": model.config.max_position_embeddings,
        "stages": _STAGES,
        "block_size": 5,
        "noise_token": 0,
        "window": _WINDOW,
        "markov_rank": 96,
    }
    if family == "dense":
        return dense.DenseConfig(
            **shared,
            heads=8,
            kv_heads=4,
            head_size=64,
            mlp_size=1024,
            rotary=plain_rotary(_ROPE_THETA, 64),
            # Training shows it no longer distances, so serving mustn't either.
            sliding_windows=(_WINDOW,) * _STAGES,
            attention=AttentionSpec(sliding_causal=False),
            norm_eps=1e-6,
            pruned_vocab_size=draft_vocab_size if draft_vocab_size < len(embedding) else None,
            verifier=target,
        )
    name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
    return replace(
        V41_FLASH,
        **shared,
        heads=4,
        head_size=256,
        rope_theta=_ROPE_THETA,
        query_rank=256,
        output_groups=2,
        output_rank=256,
        experts=4,
        expert_size=256,
        sinkhorn_iterations=3,
        compact=deepseek.Compact(target, name, draft_vocab_size),
    )


def new_student(
    config: Config, model: Any, target_ids: Tensor, examples: Sequence[Example], seed: int
) -> Student:
    # Position 0 is the target's attention sink, whose huge values would set the scale of a few channels.
    taps = torch.cat([example.taps[1:].flatten(1) for example in examples[:_TEXTS_FOR_TAP_STATISTICS]])
    tap_rms = taps.float().square().mean(0).sqrt().clamp(min=1e-6)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        return (DenseStudent if isinstance(config, dense.DenseConfig) else DeepSeekStudent)(
            config, embedding.detach(), head.detach()[target_ids], target_ids.to(head.device), tap_rms
        )

"""The small drafter's shape, and how its student is set up from a target and a corpus."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...drafter._deepseek.config import Compact, DeepSeekConfig
from ...drafter._synthetic import V41_FLASH
from ._examples import Example
from ._student import Student

_DRAFT_VOCAB_SIZE = 8192
_TEXTS_FOR_TAP_STATISTICS = 256


def default_tap_layers(layers: int) -> tuple[int, ...]:
    """An early tap says which token a row is, which copying needs. Late ones say what comes next."""
    return tuple(sorted({min(round(share * layers), layers - 1) for share in (0.07, 0.47, 0.77, 1)}))


def small_config(target: str, model: Any, tap_layers: Sequence[int]) -> DeepSeekConfig:
    """V4.1's architecture at a size that trains on a CPU and quantises to about 11 MB for hidden 576."""
    embedding = model.get_input_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
    return replace(
        V41_FLASH,
        vocab_size=len(embedding),
        hidden_size=embedding.shape[1],
        target_layers=model.config.num_hidden_layers,
        tap_layers=tuple(tap_layers),
        max_positions=model.config.max_position_embeddings,
        stages=2,
        noise_token=0,
        window=256,
        heads=4,
        head_size=256,
        rope_theta=1000.0,
        query_rank=256,
        output_groups=2,
        output_rank=256,
        experts=4,
        expert_size=256,
        sinkhorn_iterations=3,
        markov_rank=96,
        compact=Compact(target, name, min(_DRAFT_VOCAB_SIZE, len(embedding))),
    )


def new_student(
    config: DeepSeekConfig, model: Any, target_ids: Tensor, examples: Sequence[Example], seed: int
) -> Student:
    # Position 0 is the target's attention sink, whose huge values would set the scale of a few channels.
    taps = torch.cat([example.taps[1:].flatten(1) for example in examples[:_TEXTS_FOR_TAP_STATISTICS]])
    tap_rms = taps.float().square().mean(0).sqrt().clamp(min=1e-6)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        return Student(
            config, embedding.detach(), head.detach()[target_ids], target_ids.to(head.device), tap_rms
        )

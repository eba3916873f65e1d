"""Tunes the products before graphs freeze their launches."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...exl3.capture import uncaptured
from ...exl3.tuning import Tuner
from ...fused.types import KvFormat
from ..families.recognition import build_model
from ..model.config import Config
from ..model.parts import Parts, Product, WrappedParts
from .buffers import Request, Rows
from .runner import GraphKey, Runner
from .storage import Storage


def tune_products(
    tuner: Tuner,
    parts: Parts,
    config: Config,
    kv_format: KvFormat,
    storage: Storage,
    last_position: Tensor,
    keys: Collection[GraphKey],
    progress: bool,
) -> None:
    """Runs the steps on the scratch slot, to learn each product's row counts and get inputs for it."""
    if tuner.seconds_left <= 0 and tuner.store.is_empty:
        return
    from ...exl3.tuning.products import Survey, tune_cases  # it imports Triton

    survey = Survey()

    def watch(name: str, part: Product, _: Callable[[Parts], Product]) -> Product:
        return part if hasattr(parts.ops, name) else survey.watch(part)

    model = build_model(config, WrappedParts(parts, watch), kv_format)
    runner, scratch = Runner(model, config, storage, last_position, keys, uncaptured), storage.scratch_slot
    context = min(8, config.window)
    taps = torch.randn(context, config.tap_width, generator=torch.Generator().manual_seed(0))
    for key in reversed(runner.keys):  # so that a class of row counts is timed at its fullest
        if not key.sampled:
            # Anchors differ, or every request would go to the same experts.
            anchors = (index * config.vocab_size // (key.batch + 1) for index in range(1, key.batch + 1))
            requests = [Request(scratch, 0, context - 1, anchor) for anchor in anchors]
            positions = [row % context for row in range(key.insert_rows)]
            runner.inputs.fill(
                key.batch, requests, Rows([scratch] * len(positions), positions, [taps[positions]])
            )
            runner.run_eagerly(key)
    tune_cases(survey.cases, tuner, partial(_tracked, progress))


def _tracked(wanted: bool, cases: list[Any]) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(cases, "Tuning for this card", console=Console(stderr=True), disable=not wanted)

"""A synthetic drafter's decode rounds: graph replay against the same step run eagerly."""

from collections.abc import Iterator

import torch

from ....drafter import Drafter
from ....drafter.checks.synthetic import named_weights
from ....drafter.runtime.runner import GraphKey
from ....exl3.tuning import tuner_for
from ..graphs.timing import Bench
from .drafters import captured_drafter, use_device
from .plan import Form, Row, SkippedError


def rounds(device_name: str, form: Form, name: str) -> Iterator[Row]:
    weights = form.drafters[name]
    drafter = captured_drafter(named_weights(weights), use_device(device_name), form.batch_sizes)
    with torch.inference_mode():
        bench, keys = Bench(drafter, form.seconds, drafter.info.window), _rounds_of(drafter)
        for key in keys:
            if not key.sampled or key.batch in form.few_batch_sizes:
                yield _describe(drafter, weights) | bench.time_step(key)
        for key in keys:
            if not key.sampled and key.batch in form.few_batch_sizes:
                yield {"batch": key.batch} | bench.break_down(key)


def tuned_rounds(device_name: str, form: Form, name: str) -> Iterator[Row]:
    """After the tuning that a first start does, with the same cache but less time."""
    device, weights = use_device(device_name), form.drafters[name]
    if (tuner := tuner_for(device, form.tune_seconds)) is None:
        raise SkippedError("only a card is tuned")
    drafter = captured_drafter(named_weights(weights), device, form.few_batch_sizes, tuner)
    choices = {key: verdict._asdict() for key, verdict in tuner.store.made.items()}
    yield {"new_choices": choices, "untimed": len(tuner.unanswered)}
    with torch.inference_mode():
        bench = Bench(drafter, form.seconds, drafter.info.window)
        for key in _rounds_of(drafter):
            if not key.sampled:
                yield _describe(drafter, weights) | bench.time_step(key)
    if tuner.failure:
        raise RuntimeError(tuner.failure)


def _rounds_of(drafter: Drafter) -> list[GraphKey]:
    return [key for key in drafter.probe.runner.keys if key.batch and key.insert_rows]


def _describe(drafter: Drafter, weights: str) -> Row:
    return {
        "weights": weights,
        "backend": drafter.info.backend,
        "context_rows": drafter.info.window,
        "resident_bytes": sum(drafter.memory_table().values()),
    }

"""The scheduler, each fixed verify length and plain decoding, timed on the same prompts."""

import random
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import torch

from ...engines import CostTable, FixedLength, Scheduler
from ...engines.fit import served_drafts
from ...engines.prompt import Prompt
from ...engines.transformers import Completion, Engine
from ..generation import summarise, warm_up
from ..machine import hardware_name
from ..sidecar import PrivateSidecar
from .lockstep import answer_in_lockstep


def measure(
    sidecar: PrivateSidecar,
    target: str,
    texts: Sequence[Prompt],
    table: CostTable | None,
    tokens: int,
    seconds: float,
) -> dict[str, Any]:
    engines = {"plain": (plain := Engine.load(target, dtype=torch.float32))}
    info = sidecar.wait_ready()
    deadline = monotonic() + seconds

    def speculative(policy: Any) -> Engine:
        return Engine(plain.model, plain.tokenizer, client=sidecar.client, policy=policy)

    engines |= {f"fixed {k}": speculative(FixedLength(k)) for k in range(served_drafts(info) + 1)}
    warm_up(*engines.values())
    table = table or speculative(None).measure_costs(context=128, repeats=15)
    engines["scheduler"] = speculative(Scheduler(table))
    trials, rng = [], random.Random(0)
    for text in texts:
        trials.append(answer_in_lockstep(engines, text, tokens, rng))
        if monotonic() >= deadline:
            break
    setting = {"hardware": hardware_name(plain.model.device), "calibration": info.calibration}
    return setting | {"costs": table.as_fields()} | _compare(list(engines), trials)


def _compare(names: Sequence[str], trials: Sequence[Mapping[str, Completion]]) -> dict[str, Any]:
    rows = {}
    for name in names:
        completions = [trial[name] for trial in trials]
        rows[name] = row = summarise(completions)
        if not row["rounds"]:
            raise ValueError("every answer ended at its first token, so there is nothing to time")
        row["mean_verify_length"] = sum(sum(each.offered_by_position) for each in completions) / row["rounds"]
        row["same_as_plain"] = all(trial[name].token_ids == trial["plain"].token_ids for trial in trials)
        row["speed_ratio"] = row["tokens_per_second"] / rows["plain"]["tokens_per_second"]
    best = max(
        (name for name in names if name.startswith("fixed")), key=lambda name: rows[name]["speed_ratio"]
    )
    return {
        "prompts": len(trials),
        "policies": rows,
        "best_fixed": best,
        "scheduler_over_best_fixed": rows["scheduler"]["speed_ratio"] / rows[best]["speed_ratio"],
    }

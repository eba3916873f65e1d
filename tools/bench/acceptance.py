"""A drafter's accepted length, exactness and speed on a file of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ...engines.transformers import Completion, Engine
from ...engines.transformers.loading import load_target, pack_linears
from ...engines.transformers.text import encode_prompt
from ..generation import summarise, warm_up
from ..prompts import Prompt
from ..sidecar import PrivateSidecar
from .prompt_lookup import RULE, replay_prompt_lookup

_track = partial(track, console=Console(stderr=True), transient=True, refresh_per_second=1)


@dataclass(frozen=True)
class _Trial:
    source: str
    prompt: list[int]
    reference: list[int]  # transformers' own greedy answer
    drafted: Completion
    plain: Completion

    @property
    def exact(self) -> bool:
        return self.drafted.token_ids == self.reference


def measure(sidecar: PrivateSidecar, target: str, entries: Sequence[Prompt], tokens: int) -> dict[str, Any]:
    model, tokenizer = load_target(target, None, torch.float32)
    info = sidecar.wait_ready()
    speculative, plain = Engine(model, tokenizer, client=sidecar.client), Engine(model, tokenizer)
    encoded = [encode_prompt(tokenizer, entry.text) for entry in entries]
    # Before the linears are packed, so that the reference owes nothing to our code.
    references = [_reference(model, each, tokens, plain.stop_ids) for each in _track(encoded, "Reference")]
    pack_linears(model)
    warm_up(speculative, plain)
    trials = []
    for entry, prompt, reference in zip(_track(entries, "Measuring"), encoded, references, strict=True):
        [drafted] = speculative.generate([prompt], max_new_tokens=tokens)
        [undrafted] = plain.generate([prompt], max_new_tokens=tokens)
        trials.append(_Trial(entry.source or "unlabelled", prompt, reference, drafted, undrafted))
    return {"backend": info.backend, **_report(trials)}


def _reference(model: Any, prompt: list[int], max_new_tokens: int, stop_ids: frozenset[int]) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(ids)
    output = model.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(stop_ids) or None,
    )
    return output[0, len(prompt) :].tolist()


def _report(trials: Sequence[_Trial]) -> dict[str, Any]:
    depth = max(len(trial.drafted.offered_by_position) for trial in trials)
    sources = dict.fromkeys(trial.source for trial in trials)
    return {
        "drafts_per_round": depth,
        "prompt_lookup_rule": RULE,
        "sources": {
            source: _pool([trial for trial in trials if trial.source == source], depth) for source in sources
        },
        "overall": _pool(trials, depth),
        "inexact_prompts": [number for number, trial in enumerate(trials, 1) if not trial.exact],
    }


def _pool(trials: Sequence[_Trial], depth: int) -> dict[str, Any]:
    summary = summarise([trial.drafted for trial in trials])
    plain_speed = summarise([trial.plain for trial in trials])["tokens_per_second"]
    lookups = [replay_prompt_lookup(trial.prompt, trial.drafted.token_ids, depth) for trial in trials]
    lookup_rounds, lookup_accepted = map(sum, zip(*lookups, strict=True))
    speed = summary["tokens_per_second"]
    return {
        "prompts": len(trials),
        "exact": sum(trial.exact for trial in trials),
        **summary,
        "prompt_lookup_accepted_length": 1 + lookup_accepted / max(lookup_rounds, 1),
        "plain_tokens_per_second": plain_speed,
        "speed_ratio": speed / plain_speed if speed and plain_speed else None,
    }

"""A drafter's accepted length, exactness and speed on a file of prompts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ...engines.lookup import DEFAULT_DRAFTS
from ...engines.transformers import Completion, Engine, Prompt
from ...engines.transformers.loading import load_target, pack_linears
from ...engines.transformers.text import encode_prompts
from ..generation import summarise, warm_up
from ..sidecar import PrivateSidecar
from .lockstep import answer_in_lockstep

_track = partial(track, console=Console(stderr=True), transient=True, refresh_per_second=1)


@dataclass(frozen=True)
class _Trial:
    source: str
    prompt: list[int]
    reference: list[int]  # transformers' own greedy answer
    answers: dict[str, Completion]  # by way of drafting

    @property
    def exact(self) -> bool:
        return all(answer.token_ids == self.reference for answer in self.answers.values())


def measure(sidecar: PrivateSidecar, target: str, entries: Sequence[Prompt], tokens: int) -> dict[str, Any]:
    model, tokenizer = load_target(target, None, torch.float32)
    info = sidecar.wait_ready()
    plain = Engine(model, tokenizer)
    engines = {
        "drafter": Engine(model, tokenizer, client=sidecar.client),
        "lookup": Engine(model, tokenizer, lookup=True),
        "both": Engine(model, tokenizer, client=sidecar.client, lookup=True),
        "plain": plain,
    }
    encoded = encode_prompts(tokenizer, entries, model.config.get_text_config(decoder=True).vocab_size)
    jobs = [(prompt, entry.max_new_tokens or tokens) for prompt, entry in zip(encoded, entries, strict=True)]
    # Before the linears are packed, so that the reference owes nothing to our code.
    references = [_reference(model, *job, plain.stop_ids) for job in _track(jobs, "Reference")]
    pack_linears(model)
    warm_up(*engines.values())
    trials, rng = [], random.Random(0)
    for entry, (prompt, most), reference in zip(_track(entries, "Measuring"), jobs, references, strict=True):
        answers = answer_in_lockstep(engines, Prompt(token_ids=prompt), most, rng)
        trials.append(_Trial(entry.source or "unlabelled", prompt, reference, answers))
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
    sources = dict.fromkeys(trial.source for trial in trials)
    return {
        "drafts_per_round": max(len(trial.answers["drafter"].offered_by_position) for trial in trials),
        "prompt_lookup_rule": f"copy up to {DEFAULT_DRAFTS} tokens from after an earlier match in the text",
        "sources": {name: _pool([trial for trial in trials if trial.source == name]) for name in sources},
        "overall": _pool(trials),
        "inexact_prompts": [number for number, trial in enumerate(trials, 1) if not trial.exact],
    }


def _pool(trials: Sequence[_Trial]) -> dict[str, Any]:
    """The drafter's figures are at the top level."""
    ways = {way: summarise([trial.answers[way] for trial in trials]) for way in trials[0].answers}
    plain_speed = ways.pop("plain")["tokens_per_second"]
    for summary in ways.values():
        speed = summary["tokens_per_second"]
        summary["speed_ratio"] = speed / plain_speed if speed and plain_speed else None
    return {
        "prompts": len(trials),
        "exact": sum(trial.exact for trial in trials),
        **ways.pop("drafter"),
        "prompt_lookup_accepted_length": ways["lookup"]["accepted_length"],
        "plain_tokens_per_second": plain_speed,
        **ways,
    }

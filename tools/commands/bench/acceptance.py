"""`dspark bench acceptance`: what a drafter buys on a file of prompts."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from ...bench.prompt_lookup import RULE, replay_prompt_lookup
from ...generation import MaxNewTokens, configure_output, describe_missed_rounds, summarise, warm_up
from ...options import AsJson
from ...prompts import read_prompts
from ...sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar

if TYPE_CHECKING:
    from ....engines.transformers import Completion

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _Trial:
    source: str
    prompt: list[int]
    reference: list[int]  # transformers' own greedy answer
    drafted: "Completion"
    plain: "Completion"

    @property
    def exact(self) -> bool:
        return self.drafted.token_ids == self.reference


def command(
    prompts: Annotated[Path, typer.Option(help='One {"prompt": ..., "source": ...} a line.')],
    drafter: DrafterOption = BUNDLED_DRAFTER,
    target: TargetOption = None,
    max_new_tokens: MaxNewTokens = 128,
    as_json: AsJson = False,
) -> None:
    """Accepted length beside prompt lookup's, exactness and speed, by source. Greedy, in float32."""
    entries = read_prompts(prompts)
    with private_sidecar(drafter) as sidecar:
        import torch

        from ....engines.transformers import Engine
        from ....engines.transformers.loading import load_target, pack_linears
        from ....engines.transformers.text import encode_prompt

        configure_output()
        target = target or sidecar.default_target()
        model, tokenizer = load_target(target, None, torch.float32)
        info = sidecar.wait_ready()
        speculative, plain = Engine(model, tokenizer, client=sidecar.client), Engine(model, tokenizer)
        encoded = [encode_prompt(tokenizer, entry.text) for entry in entries]
        # Before the linears are packed, so that the reference owes nothing to our code.
        references = [_reference(model, each, max_new_tokens) for each in _track(encoded, "Reference")]
        pack_linears(model)
        warm_up(speculative, plain)
        trials = []
        for entry, prompt, reference in zip(_track(entries, "Measuring"), encoded, references, strict=True):
            [drafted] = speculative.generate([prompt], max_new_tokens=max_new_tokens)
            [undrafted] = plain.generate([prompt], max_new_tokens=max_new_tokens)
            trials.append(_Trial(entry.source or "unlabelled", prompt, reference, drafted, undrafted))
    report = {"target": target, "drafter": drafter, "backend": info.backend, **_report(trials)}
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _track(items: Sequence[_Item], description: str) -> Iterable[_Item]:
    return track(items, description, console=Console(stderr=True), transient=True, refresh_per_second=1)


def _reference(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    import torch

    ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=max_new_tokens)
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


def _print_report(report: dict[str, Any]) -> None:
    columns = {
        "Accepted length": "accepted_length",
        "Prompt lookup": "prompt_lookup_accepted_length",
        "Tokens/s": "tokens_per_second",
        "Plain": "plain_tokens_per_second",
        "Speed ratio": "speed_ratio",
    }
    table = Table("Source", "Exact", *columns)
    for source, row in [*report["sources"].items(), ("overall", report["overall"])]:
        figures = ("-" if row[key] is None else f"{row[key]:.2f}" for key in columns.values())
        table.add_row(Text(source), f"{row['exact']}/{row['prompts']}", *figures)
    console = Console(markup=False, highlight=False)
    console.print(f"Target {report['target']}, drafter {report['drafter']} on {report['backend']}", table)
    console.print("Exact: answers equal to transformers' own greedy generate(), token for token.")
    console.print(f"Prompt lookup, up to {report['drafts_per_round']} drafts a round: {RULE}.")
    console.print("Plain: tokens/s of the same engine without a drafter. Speeds leave out the prefill.")
    if report["inexact_prompts"]:
        console.print(f"WARNING: inexact answers to prompts {report['inexact_prompts']}")
    if report["overall"]["rounds_without_drafts"]:
        console.print(f"WARNING: {describe_missed_rounds(report['overall'])}")

"""`dspark bench scheduler`: verify length by confidence, against every fixed length."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from ...bench.lockstep import PromptsOption, answer_in_lockstep, chosen_prompts
from ...generation import MaxNewTokens, configure_output, describe_missed_rounds, summarise, warm_up
from ...options import AsJson
from ...sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar

if TYPE_CHECKING:
    from ....engines.transformers import Completion

_SLOTS = 20  # one for each policy at the greatest depth, 16
_COST_REPEATS = 15


def command(
    prompts: PromptsOption = None,
    drafter: DrafterOption = BUNDLED_DRAFTER,
    target: TargetOption = None,
    calibration: Annotated[Path | None, typer.Option(help="A file from `dspark calibrate`.")] = None,
    costs: Annotated[Path | None, typer.Option(help="A cost table.", show_default="measured first")] = None,
    max_new_tokens: MaxNewTokens = 96,
    seconds: Annotated[float, typer.Option(min=0, help="No further prompt starts after this long.")] = 170,
    as_json: AsJson = False,
) -> None:
    """Tokens per second of the scheduler, of each fixed verify length and of plain decoding, in one run."""
    from ....engines import CostTable

    texts, table = chosen_prompts(prompts), CostTable.load(costs) if costs else None
    options = ["--slots", str(_SLOTS), *(["--calibration", str(calibration)] if calibration else [])]
    with private_sidecar(drafter, *options) as sidecar, Console(stderr=True).status("Measuring"):
        import torch

        from ....engines import FixedLength, Scheduler
        from ....engines.fit import served_drafts
        from ....engines.transformers import Engine
        from ...machine import hardware_name

        configure_output()
        target = target or sidecar.default_target()
        engines = {"plain": (plain := Engine.load(target, dtype=torch.float32))}
        info = sidecar.wait_ready()
        deadline = monotonic() + seconds

        def speculative(policy: Any) -> Engine:
            return Engine(plain.model, plain.tokenizer, client=sidecar.client, policy=policy)

        engines |= {f"fixed {k}": speculative(FixedLength(k)) for k in range(served_drafts(info) + 1)}
        warm_up(*engines.values())
        table = table or speculative(None).measure_costs(context=128, repeats=_COST_REPEATS)
        engines["scheduler"] = speculative(Scheduler(table))
        trials, rng = [], random.Random(0)
        for text in texts:
            trials.append(answer_in_lockstep(engines, text, max_new_tokens, rng))
            if monotonic() >= deadline:
                break
    report = {
        "target": target,
        "drafter": drafter,
        "hardware": hardware_name(plain.model.device),
        "calibration": info.calibration,
        "costs": table.as_fields(),
        **_compare(list(engines), trials),
    }
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _compare(names: Sequence[str], trials: Sequence[Mapping[str, "Completion"]]) -> dict[str, Any]:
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


def _print_report(report: dict[str, Any]) -> None:
    columns = {
        "Drafts verified": "mean_verify_length",
        "Accepted length": "accepted_length",
        "Tokens/s": "tokens_per_second",
        "Against plain": "speed_ratio",
    }
    table = Table("Policy", *columns)
    for name, row in report["policies"].items():
        table.add_row(name, *(f"{row[key]:.2f}" for key in columns.values()))
    console, costs = Console(markup=False, highlight=False), report["costs"]
    console.print(f"{report['target']} on {report['hardware']}, {report['prompts']} prompts, greedy", table)
    passes = ", ".join(f"{1000 * each:.1f}" for each in costs["verify_seconds"])
    console.print(
        f"Cost table, ms: {passes} by verify length; call {1000 * costs.get('draft_seconds', 0):.1f}."
    )
    console.print(
        f"Scheduler: {report['scheduler_over_best_fixed']:.3f}x the best length, {report['best_fixed']}. "
        "All but plain pay for the draft call."
    )
    for name, row in report["policies"].items():
        if not row["same_as_plain"]:
            console.print(f"WARNING: {name}: the text differs from plain decoding's")
        if name != "plain" and row["rounds_without_drafts"]:
            console.print(f"WARNING: {name}: {describe_missed_rounds(row)}")

"""`dspark bench scheduler`: verify length by confidence, against every fixed length."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from ...bench.lockstep import PromptsOption, chosen_prompts
from ...console import PlainConsole
from ...generation import MaxNewTokens, configure_output, describe_missed_rounds
from ...options import AsJson, print_result
from ...sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar

_SLOTS = 20  # one for each policy at the greatest depth, 16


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
    with private_sidecar(drafter, *options) as sidecar, PlainConsole(stderr=True).status("Measuring"):
        from ...bench.scheduler import measure

        configure_output()
        target = target or sidecar.default_target()
        report = {"target": target, "drafter": drafter}
        report |= measure(sidecar, target, texts, table, max_new_tokens, seconds)
    print_result(report, as_json, _print_report)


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
    console, costs = PlainConsole(), report["costs"]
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

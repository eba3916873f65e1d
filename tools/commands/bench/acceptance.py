"""`dspark bench acceptance`: what a drafter buys on a file of prompts."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from ...console import PlainConsole
from ...generation import MaxNewTokens, configure_output, describe_missed_rounds
from ...options import AsJson, print_result
from ...sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar


def command(
    prompts: Annotated[Path, typer.Option(help='One {"prompt": ..., "source": ...} a line.')],
    drafter: DrafterOption = BUNDLED_DRAFTER,
    target: TargetOption = None,
    max_new_tokens: MaxNewTokens = 128,
    as_json: AsJson = False,
) -> None:
    """Accepted length and speed of the drafter, lookup and both, by source. Greedy, in float32."""
    from ...prompts import for_greedy_answers, read_prompts

    entries = for_greedy_answers(read_prompts(prompts), keep_length=True)
    with private_sidecar(drafter) as sidecar:
        from ...bench.acceptance import measure

        configure_output()
        target = target or sidecar.default_target()
        report = {"target": target, "drafter": drafter, **measure(sidecar, target, entries, max_new_tokens)}
    print_result(report, as_json, _print_report)


def _print_report(report: dict[str, Any]) -> None:
    columns = {
        "Accepted length": "accepted_length",
        "Tokens/s": "tokens_per_second",
        "Speed ratio": "speed_ratio",
    }
    table = Table("Source", "Exact", "Drafts", *columns)
    for source, row in [*report["sources"].items(), ("overall", report["overall"])]:
        table.add_row(
            Text(source),
            f"{row['exact']}/{row['prompts']}",
            "none",
            "",
            _figure(row["plain_tokens_per_second"]),
        )
        for name, way in (("drafter", row), ("lookup", row["lookup"]), ("both", row["both"])):
            table.add_row("", "", name, *(_figure(way[key]) for key in columns.values()))
        table.add_section()
    console = PlainConsole()
    console.print(f"Target {report['target']}, drafter {report['drafter']} on {report['backend']}", table)
    console.print(
        "Exact: prompts whose four answers equal transformers' own greedy generate(), token for token."
    )
    console.print(f"Lookup: {report['prompt_lookup_rule']}. Speeds leave out the prefill.")
    if report["inexact_prompts"]:
        console.print(f"WARNING: inexact answers to prompts {report['inexact_prompts']}")
    if report["overall"]["rounds_without_drafts"]:
        console.print(f"WARNING: {describe_missed_rounds(report['overall'])}")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"

"""`dspark bench report`: that a report's time grows with the log, and its memory doesn't."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ...options import AsJson

Rounds = Annotated[int, typer.Option(help="In the long log; the short one has a tenth.", min=10_000)]


def command(rounds: Rounds = 1_000_000, as_json: AsJson = False) -> None:
    """Time `dspark report` on synthetic shadow logs of two lengths, and watch its memory."""
    from ...bench.report_growth import GROWTH, measure

    cases = measure(rounds)
    if as_json:
        print(json.dumps({"rounds": rounds, "cases": cases}))
        return
    table = Table(
        "Log", "Short, s", "Long, s", "Ratio", "Long / json.loads", "Peak MiB, short", "Peak MiB, long"
    )
    for name, row in cases.items():
        table.add_row(name, *(f"{value:.2f}" for value in row.values()))
    table.caption = f"CPU time for {rounds // GROWTH:,} and {rounds:,} rounds. Peaks are the highest so far."
    Console().print(table)

"""`dspark report`: what a drafter buys, from its acceptance logs."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..options import AsJson
from ..reporting.options import Logs, OnlyDrafter

_COSTS = "Costs, in place of those in the logs"


def command(
    logs: Logs,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained page with plots.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Try a file from `dspark calibrate` on these logs.")
    ] = None,
    drafter: OnlyDrafter = None,
    costs: Annotated[
        Path | None,
        typer.Option(help="From `dspark generate` or `dspark bench vllm`.", rich_help_panel=_COSTS),
    ] = None,
    verify_ms: Annotated[
        str | None,
        typer.Option(
            help="A target round with 0, 1, 2... drafts, as in 20,21,22.5. One value stands for all.",
            rich_help_panel=_COSTS,
        ),
    ] = None,
    plain_ms: Annotated[
        float | None, typer.Option(help="A decode step without speculation.", rich_help_panel=_COSTS)
    ] = None,
    draft_ms: Annotated[
        float | None, typer.Option(help="A call to the sidecar.", rich_help_panel=_COSTS)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Acceptance, calibration and projected speed-up from logs, and whether to switch speculation on."""
    from ...server.calibration import read_calibration
    from ..reporting.analysis import analyse
    from ..reporting.costs import parse_costs
    from ..reporting.rounds import Log
    from ..reporting.terminal import print_report

    given = parse_costs(costs, verify_ms, plain_ms, draft_ms)
    if html:
        from ..reporting.html.page import PAGE, render_page

        PAGE.check(html)
    report = analyse(Log(logs, drafter), given, read_calibration(calibration) if calibration else None)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)
    if html:
        PAGE.write(html, render_page(report))
        print(f"Wrote {html}", file=sys.stderr)

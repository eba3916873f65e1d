"""`dspark calibrate`: makes a drafter's confidences true chances on your traffic."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..options import AsJson
from ..reporting.options import Logs, OnlyDrafter

_AMPLE_ROUNDS = 10_000


def command(
    logs: Logs,
    out: Annotated[Path, typer.Option(help="The file to write, for `dspark serve --calibration`.")],
    bias: Annotated[
        bool, typer.Option(help="Without it, temperatures alone are fitted, as in the DSpark paper.")
    ] = True,
    drafter: OnlyDrafter = None,
    as_json: AsJson = False,
) -> None:
    """Fit a temperature and a bias for each draft position's confidence, from logs."""
    from ...server.calibration import CALIBRATION_FILE
    from ..console import PlainConsole
    from ..reporting.fit import fit_log
    from ..reporting.rounds import Log
    from ..reporting.tables import Section, describe_skipped
    from ..reporting.terminal import print_section

    CALIBRATION_FILE.check(out)
    log = Log(logs, drafter)
    fit = fit_log(log, bias)
    stored = fit.calibration.to_json()
    CALIBRATION_FILE.write(out, json.dumps(stored, indent=2) + "\n")
    if as_json:
        details = {"rounds": fit.rounds, "by_position": fit.positions, "skipped": log.skipped.kinds}
        print(json.dumps(stored | details))
        return
    console = PlainConsole()
    console.print(f"Wrote {out}, from {fit.rounds:,} rounds.", soft_wrap=True)
    note = "Errors are on the fitted rounds. Try the file on another log with `dspark report --calibration`."
    headings = ["Draft", "Offered", "Temperature", "Bias", "Error uncalibrated", "Error now"]
    rows = [
        (
            str(row["position"]),
            f"{row['drafts']:,}",
            f"{row['temperature']:.3f}",
            f"{row['bias']:+.3f}",
            f"{row['error_before']:.1%}",
            f"{row['error_after']:.1%}",
        )
        for row in fit.positions
    ]
    print_section(console, Section("fit", "Calibration", note, headings, [*rows]))
    for line in describe_skipped(log.skipped.kinds):
        console.print(line)
    if fit.rounds < _AMPLE_ROUNDS:
        console.print(f"WARNING: a fit on under {_AMPLE_ROUNDS:,} rounds is rough.", style="yellow")

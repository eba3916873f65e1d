"""`dspark bench rpc`: what the client and the server add to a bare exchange of the same frames."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ...options import AsJson, print_result

_KINDS = {
    "bare": "bare pyzmq",
    "dspark": "dspark",
    "frames": "dspark, no shared memory",
    "baseline": "baseline",
}


def command(
    endpoint: Annotated[
        str | None,
        typer.Argument(help="A running sidecar, to time a real link.", show_default="one of its own"),
    ] = None,
    rounds: Annotated[int, typer.Option(help="Timed exchanges of each kind.", min=1)] = 3000,
    rows: Annotated[
        int, typer.Option(help="Tap rows a request; V4.1's have 30,720 bytes.", min=1, max=128)
    ] = 6,
    batch: Annotated[int, typer.Option(help="Requests a step.", min=1, max=64)] = 1,
    device: Annotated[
        str, typer.Option(help="Where the engine's taps start; both sides copy from it.")
    ] = "cpu",
    baseline: Annotated[
        Path | None, typer.Option(help="Another checkout, whose client and server are timed too.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a step's round trip, less the drafter's own time, against bare pyzmq over TCP and IPC."""
    from ...bench.rpc.engine import measure, measure_link

    if endpoint and baseline:
        raise ValueError("--baseline starts servers of its own, so it cannot be given with an endpoint")
    if endpoint:
        report = measure_link(endpoint, rounds=rounds, rows=rows, batch=batch, device=device)
    else:
        report = measure(rounds=rounds, rows=rows, batch=batch, device=device, baseline=baseline)
    print_result(report, as_json, _show)


def _show(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(title=f"Round trip of a {report['step_bytes'] / 1000:,.0f} KB step, in microseconds")
    table.add_column("transport")
    table.add_column("exchange")
    for heading in ("median", "p99", "CPU time", "over bare"):
        table.add_column(heading, justify="right")
    for name, row in report["transports"].items():
        for kind in (kind for kind in _KINDS if f"{kind}_us" in row):
            times = (f"{row[f'{kind}_{key}']:,.0f}" for key in ("us", "p99_us", "cpu_us"))
            ratio = f"{row[f'{kind}_us'] / row['bare_us']:.2f}" if "bare_us" in row else ""
            table.add_row(name, _KINDS[kind], *times, ratio)
    table.caption = f"{report['rounds']:,} exchanges of each kind. CPU time is of the processes started here."
    Console(markup=False, emoji=False).print(table)

"""`dspark bench rpc`: what the client and the server add to a bare exchange of the same frames."""

import json
from typing import Annotated

import typer


def command(
    rounds: Annotated[int, typer.Option(help="Timed exchanges of each kind.", min=1)] = 3000,
    rows: Annotated[int, typer.Option(help="Tap rows a request; each is 30,720 bytes.", min=1, max=128)] = 6,
    batch: Annotated[int, typer.Option(help="Requests a step.", min=1, max=64)] = 1,
    device: Annotated[
        str, typer.Option(help="Where the engine's taps start; both sides copy from it.")
    ] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time a step's round trip, less the drafter's own time, against bare pyzmq over TCP and IPC."""
    from ...bench.rpc.engine import measure

    report = measure(rounds=rounds, rows=rows, batch=batch, device=device)
    if as_json:
        print(json.dumps(report))
        return

    from rich.console import Console
    from rich.table import Table

    table = Table(title=f"Round trip of a {report['step_bytes'] / 1000:,.0f} KB step, in microseconds")
    table.add_column("transport")
    for heading in ("bare pyzmq", "dspark", "ratio", "bare p99", "dspark p99"):
        table.add_column(heading, justify="right")
    for name, row in report["transports"].items():
        medians = (f"{row[key]:,.0f}" for key in ("bare_us", "dspark_us"))
        tails = (f"{row[key]:,.0f}" for key in ("bare_p99_us", "dspark_p99_us"))
        table.add_row(name, *medians, f"{row['ratio']:.2f}", *tails)
    table.caption = f"Medians of {rounds:,} interleaved exchanges."
    Console().print(table)

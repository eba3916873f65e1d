"""The `dspark` command. Command modules import torch only when they run, so `--help` is quick."""

import sys

import typer
from rich.console import Console

app = typer.Typer(
    help="A DSpark speculative-decoding drafter that runs as a sidecar.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Benchmarks.", no_args_is_help=True)
app.add_typer(bench, name="bench")


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:
        # These are how the package reports bad input and a hostile environment; the rest are bugs.
        Console(stderr=True, soft_wrap=True).print(f"error: {error}", markup=False, highlight=False)
        sys.exit(1)

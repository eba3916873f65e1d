"""The `dspark` command. Command modules import torch only when they run, so `--help` is quick."""

import os
import sys
from importlib import import_module
from importlib.metadata import version
from pkgutil import iter_modules
from typing import Annotated

import typer

from ..protocol.text import harmless, make_logs_harmless

# An engine and a sidecar on one CPU take turns, so each may use every core, provided that the waiting one's
# OpenMP threads go to sleep. By default they spin for milliseconds. This still bridges the gap between ops.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "20000", "KMP_BLOCKTIME": "1"}
_LONGEST_ERROR = 2000  # characters


def _collect_commands(package_name: str, summary: str) -> typer.Typer:
    """A module of the package that defines `command` becomes the command of its name."""
    app = typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for entry in iter_modules(import_module(package_name).__path__):
        if not entry.ispkg:
            app.command(entry.name)(import_module(f"{package_name}.{entry.name}").command)
    return app


app = _collect_commands(
    "dspark.tools.commands", "A DSpark speculative-decoding drafter that runs as a sidecar."
)
app.add_typer(_collect_commands("dspark.tools.commands.bench", "Benchmarks."), name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dspark-drafter {version('dspark-drafter')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _shortened(message: str) -> str:
    """A message may quote a value of any length. Its subject is at the start, and its advice at the end."""
    half = _LONGEST_ERROR // 2
    return message if len(message) <= _LONGEST_ERROR else f"{message[:half]} ... {message[-half:]}"


def main() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _SHORT_SPIN.items():
            os.environ.setdefault(name, value)  # torch reads them once, when it is imported
    make_logs_harmless()
    try:
        app(prog_name="dspark")
    except (ValueError, OSError) as error:
        # These are how the package reports bad input and an unusable environment; the rest are bugs.
        print(f"error: {harmless(_shortened(str(error)))}", file=sys.stderr)
        sys.exit(1)

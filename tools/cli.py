"""The `dspark` command. Command modules import torch only when they run, so `--help` is quick."""

import sys
from importlib import import_module
from pkgutil import iter_modules

import typer


def _collect_commands(package_name: str, summary: str) -> typer.Typer:
    """A module of the package that defines `command` becomes the command of its name."""
    app = typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for entry in iter_modules(import_module(package_name).__path__):
        if not entry.name.startswith("_") and not entry.ispkg and entry.name != "cli":
            app.command(entry.name)(import_module(f"{package_name}.{entry.name}").command)
    return app


app = _collect_commands("dspark.tools", "A DSpark speculative-decoding drafter that runs as a sidecar.")
app.add_typer(_collect_commands("dspark.tools.bench", "Benchmarks."), name="bench")


def main() -> None:
    try:
        app(prog_name="dspark")
    except (ValueError, OSError) as error:
        # These are how the package reports bad input and an unusable environment; the rest are bugs.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)

"""`dspark bench card`: everything worth knowing about this card, in one run and one file."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ...bench.card.plan import PARTS
from ...options import AsJson, Device

_NAMES = [part.name for part in PARTS]


def command(
    output: Annotated[
        Path | None,
        typer.Option(
            help="The JSON file. The page goes beside it, as .md.", show_default="a new dspark-card.json here"
        ),
    ] = None,
    device: Device = None,
    parts: Annotated[
        str | None, typer.Option(help=f"Only these, with commas between: {', '.join(_NAMES)}.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="The time limit, which the parts share.")] = 8,
    short: Annotated[bool, typer.Option("--short", help="Tiny drafters, as a CPU always gets.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check and time this card, with no download, and write a JSON file and a page to post."""
    from rich.console import Console
    from rich.markdown import Markdown

    from ...bench.card.page import render_page
    from ...bench.card.results import choose_path, page_path
    from ...bench.card.run import run

    wanted = _NAMES if parts is None else [name.strip() for name in parts.split(",")]
    if unknown := [name for name in wanted if name not in _NAMES]:
        raise ValueError(f"--parts takes {', '.join(_NAMES)}, not {unknown[0]!r}")
    if not 0 < minutes <= 1440:
        raise ValueError(f"--minutes must be above 0 and at most 1440, not {minutes:g}")
    path = choose_path(output)
    results = run([part for part in PARTS if part.name in wanted], device, short, 60 * minutes, path)
    if as_json:
        print(json.dumps(results))
    else:
        Console().print(Markdown(render_page(results)))
    print(f"Wrote {path} and {page_path(path)}.", file=sys.stderr)
    raise typer.Exit(any(part["status"] not in ("ok", "skipped") for part in results["parts"].values()))

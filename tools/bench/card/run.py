"""One run: the parts in turn, each saved as it goes."""

import time
from collections.abc import Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from ...console import PlainConsole
from .plan import MACHINE, Part
from .results import FORMAT_VERSION, KIND, anonymised, save
from .supervisor import run_part

_SPARE = 0.02  # of the time limit, for starting and for stopping the last part


def run(parts: Sequence[Part], device: str | None, short: bool, seconds: float, path: Path) -> dict[str, Any]:
    """A CPU always gets the short form. If there is no such device it raises, and writes nothing."""
    console, started = PlainConsole(stderr=True), time.monotonic()
    first: dict[str, Any] = {}
    with console.status("Looking at the machine"):
        run_part(MACHINE, device or "", "short", seconds / 4, first.update)
    if not first["rows"]:
        raise ValueError(first["error"].removeprefix("ValueError: "))
    machine = {name: value for row in first["rows"] for name, value in row.items()}
    if "error" in first:
        machine |= anonymised({"error": first["error"]})
    results: dict[str, Any] = {
        "kind": KIND,
        "format_version": FORMAT_VERSION,
        "date": date.today().isoformat(),
        "form": "short" if short or machine["device"] == "cpu" else "full",
        "machine": machine,
        "parts": {part.name: {"status": "not run", "rows": []} for part in parts},
    }

    def note(name: str, result: dict[str, Any]) -> None:
        results["parts"][name] = anonymised(result)
        results["seconds"] = round(time.monotonic() - started, 1)
        save(results, path)

    console.print(f"{machine['hardware']}: the {results['form']} form, saved to {path} as it goes.")
    for index, part in enumerate(parts):
        left = started + seconds * (1 - _SPARE) - time.monotonic()
        allowed = max(left, 0) * part.share / sum(later.share for later in parts[index:])
        with console.status(f"{part.name} ({index + 1} of {len(parts)}), for at most {allowed:.0f} s"):
            run_part(part, machine["device"], results["form"], allowed, partial(note, part.name))
        result = results["parts"][part.name]
        console.print(
            f"{part.name}: {result['status']} in {result['seconds']:.0f} s. {result.get('error', '')}"
        )
    return results

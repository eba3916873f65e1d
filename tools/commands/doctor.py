"""`dspark doctor`: checks this machine's kernels."""

import json
from typing import Annotated, Any

import typer

from ...protocol.text import harmless
from ..options import AsJson, Device, Dtype, opens_checkpoint


@opens_checkpoint
def command(
    checkpoint: Annotated[
        str | None,
        typer.Argument(help="Check with these weights.", show_default="random ones of each family"),
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Compare each kernel with its reference, and graph replay with eager steps, on this machine."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ...drafter.checkpoint.reading import Checkpoint
    from ..diagnosis import diagnose, probe_weights
    from ..machine import chosen_device, hardware_name, package_versions

    chosen = chosen_device(device)
    if checkpoint:
        opened = Checkpoint(checkpoint, **opening)
    findings = diagnose([opened] if checkpoint else probe_weights(chosen), chosen, dtype)
    failed = [finding for finding in findings if not finding.passed]
    machine = {"device": str(chosen), "hardware": hardware_name(chosen), "versions": package_versions()}
    if as_json:
        print(json.dumps(machine | {"passed": not failed, "checks": [vars(finding) for finding in findings]}))
    else:
        table = Table("back end", "family", "check", "result", "detail", title=hardware_name(chosen))
        for finding in findings:
            result = "[green]ok" if finding.passed else "[red]FAILED"
            table.add_row(
                finding.backend, finding.family, finding.name, result, Text(harmless(finding.detail))
            )
        Console().print(table)
        print(
            ", ".join(f"{name} {version or 'not installed'}" for name, version in package_versions().items())
        )
        print(f"{len(findings) - len(failed)} of {len(findings)} checks passed.")
    raise typer.Exit(1 if failed else 0)

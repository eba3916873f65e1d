"""`dspark quantize`: writes a drafter's linears as EXL3."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..options import AsJson, Device, opens_checkpoint


def _bits_for(part: str) -> Any:
    return typer.Option(help=f"For {part}.", show_default="--bits")


@opens_checkpoint
def command(
    source: Annotated[str, typer.Argument(help="A checkpoint: a folder or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="The new folder. Nothing is overwritten.")],
    bits: Annotated[
        float, typer.Option(help="Bits per weight: 1 to 8, 1.5, 2.5 or 3.5. 16 leaves weights as they are.")
    ],
    tap_bits: Annotated[float | None, _bits_for("the tap projection")] = None,
    attention_bits: Annotated[float | None, _bits_for("attention")] = None,
    mlp_bits: Annotated[float | None, _bits_for("MLPs and shared experts")] = None,
    expert_bits: Annotated[float | None, _bits_for("routed experts")] = None,
    head_bits: Annotated[float | None, _bits_for("the head")] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(help="A file of prompts for the target, a trace, or a distillation corpus."),
    ] = None,
    calibration_count: Annotated[int, typer.Option(min=1, help="The most calibration texts to use.")] = 128,
    target: Annotated[
        str | None,
        typer.Option(
            help="The target's folder or hub id. It answers the prompts, and lends what the drafter lacks.",
            show_default="the one in config.json",
        ),
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Write an EXL3 copy of a drafter. After an interruption, the same command continues."""
    from ...drafter.checkpoint.reading import Checkpoint
    from ..generation import configure_output
    from ..quantization.job import Plan, quantize_checkpoint
    from ..quantization.rates import Rates

    if calibration is not None:
        configure_output()
    rates = Rates(bits, tap_bits, attention_bits, mlp_bits, expert_bits, head_bits)
    checkpoint = Checkpoint(source, target=target, **opening)
    report = quantize_checkpoint(checkpoint, dest, Plan(rates, calibration, calibration_count, device))
    if as_json:
        print(json.dumps(report))
        return
    _print_errors(report["matrices"], calibrated=calibration is not None)
    print(f"Wrote {dest}: {report['bytes'] / 1e6:,.1f} MB")


def _print_errors(matrices: list[dict[str, Any]], *, calibrated: bool) -> None:
    from statistics import fmean

    from rich.table import Table

    from ..console import PlainConsole

    key, measure = ("output_error", "output") if calibrated else ("relative_error", "weight")
    groups: dict[tuple[str, float], list[dict[str, Any]]] = {}
    for matrix in matrices:
        groups.setdefault((matrix["component"], matrix["bits"]), []).append(matrix)
    table = Table("Component", "Bits", "Count", "Mean", "Worst", title=f"Relative {measure} error")
    table.add_column("Worst matrix", overflow="fold")
    for (component, bits), group in groups.items():
        worst, mean = max(group, key=lambda matrix: matrix[key]), fmean(matrix[key] for matrix in group)
        table.add_row(
            component, f"{bits:g}", str(len(group)), f"{mean:.4f}", f"{worst[key]:.4f}", worst["name"]
        )
    PlainConsole().print(table)

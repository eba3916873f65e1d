"""`dspark quantize`: writes a drafter's linears as EXL3."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ._options import AsJson


def command(
    source: Annotated[str, typer.Argument(help="A checkpoint: a folder or a hub id.")],
    dest: Annotated[Path, typer.Argument(help="The new folder. Nothing is overwritten.")],
    bits: Annotated[float, typer.Option(help="Bits per weight: 1 to 8, or 1.5, 2.5 or 3.5.")],
    expert_bits: Annotated[
        float | None, typer.Option(help="For the routed experts.", show_default="--bits")
    ] = None,
    head_bits: Annotated[float | None, typer.Option(help="For the head.", show_default="--bits")] = None,
    as_json: AsJson = False,
) -> None:
    """Write an EXL3 copy of a drafter."""
    from rich.console import Console
    from rich.table import Table

    from ._quantizing import Rates, quantize_checkpoint

    rates = Rates(
        bits, bits if expert_bits is None else expert_bits, bits if head_bits is None else head_bits
    )
    matrices = quantize_checkpoint(source, dest, rates)
    size = sum(path.stat().st_size for path in dest.iterdir())
    if as_json:
        print(json.dumps({"bytes": size, "matrices": [vars(matrix) for matrix in matrices]}))
        return
    table = Table("bits", "matrices", "worst relative error", "in")
    for rate in sorted({matrix.bits for matrix in matrices}):
        group = [matrix for matrix in matrices if matrix.bits == rate]
        worst = max(group, key=lambda matrix: matrix.relative_error)
        table.add_row(f"{rate:g}", str(len(group)), f"{worst.relative_error:.4f}", worst.name)
    Console().print(table)
    print(f"Wrote {dest}: {size / 1e6:,.1f} MB")

"""`dspark replay`: drafters' accepted length on recorded traffic."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..options import AsJson, Device, Dtype, Window, opens_checkpoint, print_result


@opens_checkpoint
def command(
    trace: Annotated[Path, typer.Argument(help="From `dspark generate --record`, or an engine's `record`.")],
    drafter: Annotated[list[str], typer.Option(help="A folder, a hub id, or `demo`. Repeatable.")],
    lookup: Annotated[bool, typer.Option("--lookup", help="Score each with lookup beside it.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    window: Window = None,
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Score drafters on a trace, side by side, with no target."""
    import torch

    from ..replay.comparison import compare, print_comparison

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    loading = {"device": device, "dtype": dtype, "window": window}
    print_result(compare(trace, drafter, lookup, opening, loading), as_json, print_comparison)

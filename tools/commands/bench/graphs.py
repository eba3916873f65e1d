"""`dspark bench graphs`: what each captured step costs, and where the time goes."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ...options import (
    SYNTHETIC_NAMES,
    AsJson,
    Device,
    Dtype,
    Window,
    opens_checkpoint,
    parse_counts,
    print_result,
)


@opens_checkpoint
def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder, a hub id, or `demo`.", show_default="demo")
    ] = None,
    synthetic: Annotated[
        str | None, typer.Option(help=f"Random weights at full size: {SYNTHETIC_NAMES}. Or tiny.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_sizes: str = "1,2,3,4",
    depths: Annotated[str | None, typer.Option(show_default="the trained block")] = None,
    n_outs: Annotated[str | None, typer.Option(show_default="all of a block's drafts, and one fewer")] = None,
    insert_rows: str = "8,16,32,64,128",
    exl3_backend: Annotated[str, typer.Option(help="auto, triton or exllamav3.")] = "auto",
    markov_cache_mib: Annotated[int, typer.Option(min=0, help="Memory for precomputed Markov rows.")] = 0,
    window: Window = None,
    context: Annotated[int, typer.Option(min=1, help="Context rows per request, up to the window.")] = 1024,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on each key.")] = 2.0,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this PNG, SVG or PDF file.")] = None,
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Time graph replay against eager steps, key by key."""
    from ...bench.graphs.report import draw, show
    from ...bench.graphs.timing import Workload, benchmark, open_weights
    from ...figures import check_plot_path
    from ...machine import chosen_device

    if plot:
        check_plot_path(plot, "bench graphs")
    workload = Workload(
        batch_sizes=parse_counts(batch_sizes, "--batch-sizes"),
        depths=None if depths is None else parse_counts(depths, "--depths"),
        n_outs=None if n_outs is None else parse_counts(n_outs, "--n-outs"),
        insert_rows=parse_counts(insert_rows, "--insert-rows"),
        window=window,
        context=context,
        seconds=seconds,
    )
    weights = open_weights(checkpoint, synthetic, **opening)
    results = benchmark(weights, chosen_device(device), dtype, exl3_backend, markov_cache_mib, workload)
    results["weights"] = f"synthetic {synthetic}" if synthetic else checkpoint or "demo"
    print_result(results, as_json, show)
    if plot:
        draw(results, plot)

"""`dspark bench graphs`: what each captured step costs, and where the time goes."""

import json
from pathlib import Path
from typing import Annotated

import typer

from .._options import AsJson, Device, Dtype, parse_counts


def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder, a hub id, or `demo`.", show_default="demo")
    ] = None,
    synthetic: Annotated[
        str | None, typer.Option(help="Random weights, no download: v41 (full size, 5.8 GB) or tiny.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_sizes: str = "1,2,3,4",
    depths: Annotated[str | None, typer.Option(show_default="the trained block")] = None,
    n_outs: Annotated[str | None, typer.Option(show_default="the depths and one less")] = None,
    insert_rows: str = "8,16,32,64,128",
    exl3_backend: Annotated[str, typer.Option(help="auto, triton or exllamav3.")] = "auto",
    markov_cache_mib: Annotated[int, typer.Option(min=0, help="Memory for precomputed Markov rows.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on each key.")] = 2.0,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this PNG, SVG or PDF file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time graph replay against eager steps, key by key."""
    from .._machine import chosen_device
    from ._graph_report import check_plot_path, draw, show
    from ._graph_timing import Workload, benchmark, open_weights

    if plot:
        check_plot_path(plot)
    workload = Workload(
        batch_sizes=parse_counts(batch_sizes, "--batch-sizes"),
        depths=None if depths is None else parse_counts(depths, "--depths"),
        n_outs=None if n_outs is None else parse_counts(n_outs, "--n-outs"),
        insert_rows=parse_counts(insert_rows, "--insert-rows"),
        seconds=seconds,
    )
    weights = open_weights(checkpoint, synthetic)
    results = benchmark(weights, chosen_device(device), dtype, exl3_backend, markov_cache_mib, workload)
    results["weights"] = f"synthetic {synthetic}" if synthetic else checkpoint or "demo"
    if as_json:
        print(json.dumps(results))
    else:
        show(results)
    if plot:
        draw(results, plot)

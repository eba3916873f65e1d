"""`dspark bench load`: how a sidecar degrades when it is offered more than fits the deadline."""

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from ...options import AsJson, parse_counts, print_result
from ...sidecar import BUNDLED_DRAFTER, private_sidecar

_LARGEST_BATCH = 128  # that its own sidecar captures
_PATIENCE = 30.0


def command(
    endpoint: Annotated[
        str | None,
        typer.Argument(
            help="A running sidecar, replicas with commas, or a dns+tcp:// pool.",
            show_default="one of its own",
        ),
    ] = None,
    drafter: Annotated[str, typer.Option(help="The checkpoint for its own sidecar.")] = BUNDLED_DRAFTER,
    device: Annotated[str | None, typer.Option(help="Its own sidecar's. Default: CUDA if any.")] = None,
    slots: Annotated[int, typer.Option(help="Its own sidecar's.", min=1, max=4096)] = 384,
    requests: Annotated[
        str | None,
        typer.Option(help="The loads to offer, with commas.", show_default="up to 6 times what fits"),
    ] = None,
    timeout: Annotated[float, typer.Option(help="A step's deadline, in seconds.", min=0.0001, max=60)] = 0.05,
    pass_ms: Annotated[float, typer.Option(help="The target's time between steps.", min=0, max=1e4)] = 30.0,
    rows: Annotated[int, typer.Option(help="Tap rows a request and step.", min=1, max=128)] = 3,
    seconds: Annotated[float, typer.Option(help="Time to spend on each load.", min=0, max=3600)] = 3.0,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this PNG, SVG or PDF file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Plot drafts a second and latency against the requests offered. It slows a sidecar's other users."""
    from ....client import Client
    from ....client.stats import fetch_stats, replicas_of
    from ....drafter.runtime.runner import batch_ladder
    from ....protocol.endpoints import parse_endpoint, split_list
    from ....protocol.keys import read_client_keys
    from ...bench.load.report import draw, show
    from ...bench.load.sweep import Workload, sweep
    from ...figures import check_plot_path

    if plot:
        check_plot_path(plot, "bench load")
    levels = parse_counts(requests, "--requests") if requests else None
    workload = Workload(timeout=timeout, pass_seconds=pass_ms / 1000, rows=rows, seconds=seconds)
    with ExitStack() as stack:
        if endpoint:
            client = stack.enter_context(Client(endpoint, timeout))
            parsed = list(dict.fromkeys(map(parse_endpoint, split_list([endpoint]))))
            keys = read_client_keys(None, None, len(parsed))
            replicas = {
                each: own for given, own in zip(parsed, keys, strict=True) for each in replicas_of(given)
            }
            counters = [fetch_stats(*each, _PATIENCE)["stats"] for each in replicas.items()]
            if not (
                slots := sum(
                    each["slots"] - each["slots_used"] for each in counters if not each.get("draining")
                )
            ):
                raise OSError(f"{endpoint} has no free slot")
        else:
            sizes = ",".join(map(str, batch_ladder(min(slots, _LARGEST_BATCH))))
            options = [
                "--slots",
                str(slots),
                "--batch-sizes",
                sizes,
                *(["--device", device] if device else []),
            ]
            sidecar = stack.enter_context(private_sidecar(drafter, *options))
            sidecar.wait_ready()
            client = sidecar.client
        gc.freeze()  # a full collection over torch's objects would look like a late answer
        stack.callback(gc.unfreeze)
        results = sweep(client, slots, workload, levels)
    print_result(results, as_json, show)
    if plot:
        draw(results, plot)

"""`dspark tune`: times a drafter's products on this card, and saves the fastest launches."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..options import (
    SYNTHETIC_NAMES,
    AsJson,
    Device,
    Dtype,
    Window,
    opens_checkpoint,
)

if TYPE_CHECKING:
    from ...exl3.tuning import Tuner


@opens_checkpoint
def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder or a hub id.", show_default="the bundled drafter")
    ] = None,
    synthetic: Annotated[str | None, typer.Option(help=f"Random weights instead: {SYNTHETIC_NAMES}.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    slots: Annotated[int, typer.Option(min=1, help="Tune for batches of up to so many requests.")] = 16,
    seconds: Annotated[float, typer.Option(min=1, help="Start no new comparison after so long.")] = 600,
    exl3_backend: Annotated[str, typer.Option(help="auto, triton or exllamav3.")] = "auto",
    window: Window = None,
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Measure afresh how each product is best launched on this card. Later starts use the result."""
    from ...drafter import Drafter
    from ...drafter.loading import backend_and_dtype
    from ...exl3.tuning import tuner_for
    from ..bench.graphs.timing import open_weights
    from ..machine import chosen_device

    chosen = chosen_device(device)
    if (tuner := tuner_for(chosen, seconds, afresh=True)) is None:
        raise ValueError(f"only a CUDA card has launches to tune, and the device is {chosen}")
    weights = open_weights(checkpoint, synthetic, **opening)
    backend, activations = backend_and_dtype(chosen, dtype, exl3_backend, tuner)
    drafter = Drafter(
        weights, backend, chosen, activations, slots=slots, window=window, tuner=tuner, progress=True
    )
    drafter.capture()
    (_print_json if as_json else _print_table)(tuner)
    if tuner.failure:
        raise ValueError(tuner.failure)
    if tuner.store.path is None:
        raise OSError("the choices could not be saved; set XDG_CACHE_HOME to a writable folder")


def _print_json(tuner: "Tuner") -> None:
    store = tuner.store
    choices = {key: verdict._asdict() for key, verdict in store.made.items()}
    path = store.path and str(store.path)
    print(json.dumps({**store.header, "file": path, "choices": choices, "untimed": sorted(tuner.unanswered)}))


def _print_table(tuner: "Tuner") -> None:
    from rich.console import Console
    from rich.table import Table

    caption = "Median times of all the products of a shape. A launch is named by its rows x outputs"
    table = Table("products", "default µs", "chosen µs", "chosen", caption=caption)
    for key, (winner, times) in tuner.store.made.items():
        if times:
            table.add_row(key, f"{next(iter(times.values())):,.1f}", f"{times[winner]:,.1f}", winner)
    Console().print(table)
    if tuner.unanswered and not tuner.failure:
        print(f"The time ran out with {len(tuner.unanswered)} left; raise --seconds.")
    if tuner.store.path and tuner.store.made:
        print(f"Saved in {tuner.store.path}, which is safe to delete.")

"""What surrounds a load: the check that it will fit, and its progress bar."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ._checkpoint import Weights

_WORKING_BYTES = 384 << 20  # temporaries of loading, the self-check and the graphs
_one_bar_at_a_time = threading.Lock()  # replicas load in parallel, and two live bars garble a terminal


def require_room(device: torch.device, needs: dict[str, int]) -> None:
    """Refuses before anything is read, rather than running out of memory minutes later."""
    if device.type != "cuda":
        return
    needs = needs | {"working memory": _WORKING_BYTES}
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if sum(needs.values()) > free:
        parts = ", ".join(f"{name} {size >> 20:,}" for name, size in needs.items() if size)
        raise ValueError(
            f"the drafter won't fit {device}: it needs {sum(needs.values()) >> 20:,} MiB ({parts}), "
            f"and {free >> 20:,} of {total >> 20:,} MiB are free"
        )


@contextmanager
def showing_progress(weights: Weights, wanted: bool) -> Iterator[None]:
    if not wanted or not _one_bar_at_a_time.acquire(blocking=False):
        yield
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    try:
        with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task("Loading the drafter", total=weights.nbytes)
            weights.on_read = lambda nbytes: bar.advance(task, nbytes)
            yield
    finally:
        _one_bar_at_a_time.release()

"""What surrounds a load: the check that it will fit, and its progress bar."""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ..exl3.capture import card_memory
from ..exl3.interface import Backend
from ..exl3.selection import select_backend
from ..exl3.tuning import Tuner
from ..protocol.arguments import whole_number
from ..protocol.window import PAGE_ROWS
from .arguments import activation_dtype
from .checkpoint.weights import Weights
from .model.config import MAX_GRAPH_BATCH, MAX_WINDOW, Config
from .runtime.storage import Storage, pages_of_window

log = logging.getLogger("dspark.drafter")

POOL_SHARE = 0.25  # of the spare memory: a CPU, or a card in process, has other work too
CARD_POOL_SHARE = 0.8  # of a card that has no other

_MAX_SLOTS = 1 << 16
_PLANNED_ROWS = 4096  # for each slot: a default pool has these, if they fit
_CACHED_ROWS = 1 << 20  # and at most these, beyond full windows
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_WORKING_BYTES = 384 << 20  # temporaries of loading, the self-check and the graphs
_ALLOWED_BATCH = 4  # the graphs that this allowance covers
_LOGIT_COPIES = 6  # a step's temporaries, in fp32 logits: they and their partial sums and biases are most
_one_bar_at_a_time = threading.Lock()  # replicas load in parallel, and two live bars garble a terminal


def backend_and_dtype(
    device: torch.device, dtype: torch.dtype | str | None, choice: str = "auto", tuner: Tuner | None = None
) -> tuple[Backend, torch.dtype]:
    """With no dtype, a CPU gets float32 activations, which it has instructions for, and the products of
    bfloat16, which take the integer kernel."""
    activations = activation_dtype(dtype, device)
    products = torch.bfloat16 if dtype is None and choice in ("auto", "native") else activations
    return select_backend(device, products, choice, tuner), activations


def sized_config(config: Config, window: int | None, max_model_len: int | None) -> Config:
    """The config with the window that a drafter will keep: none longer than it can use."""
    rows = config.window if window is None else whole_number("window", window, 1, MAX_WINDOW)
    if config.window_is_adjustable:
        return replace(config, window=min(rows, config.reach or rows, max_model_len or config.max_positions))
    if rows < config.window:
        raise ValueError(f"this drafter's window is fixed at {config.window} rows; leave out --window")
    return config


def least_storage(config: Config, slots: int, dtype: torch.dtype, pool_mib: int | None = None) -> Storage:
    """An outline, with the pool that was asked for, or else with the smallest: two pages a slot."""
    slots = whole_number("slots", slots, 1, _MAX_SLOTS)
    least = Storage.outline(config, slots, fewest := 2 * slots * any(config.paged_stages), dtype)
    if pool_mib is None:
        return least
    pages = (whole_number("pool_mib", pool_mib, 0, 1 << 20) << 20) // least.page_bytes - least.first_page
    if pages < fewest:
        raise ValueError(
            f"{slots} slots need a --pool-mib of at least {math.ceil(least.pool.nbytes / 2**20)}"
        )
    return Storage.outline(config, slots, pages, dtype)


def default_storage(
    config: Config, least: Storage, spare: int | None = None, share: float = 0.0, rows: int | None = None
) -> Storage:
    """An outline whose pool takes `share` of the spare bytes, or more if each slot needs that for `rows`."""
    slots, window = least.scratch_slot, config.window * any(config.paged_stages)
    pages = slots * pages_of_window(min(window, rows or _PLANNED_ROWS)) if window else 0
    if spare is not None:
        fitting = spare / least.page_bytes - least.first_page
        useful = slots * pages_of_window(window) + _CACHED_ROWS // PAGE_ROWS
        pages = int(min(max(min(pages, CARD_POOL_SHARE * fitting), share * fitting), useful))
    fewest = least.pool.shape[1] - least.first_page
    return Storage.outline(config, slots, max(pages, fewest), least.pool.dtype)


def spare_bytes(weights: Weights, least: Storage, device: torch.device) -> int:
    """Once the weights are loaded: what is left beside the rings and the largest graphs."""
    passing = sum(passing_needs(weights).values()) + least.window_bytes
    if device.type != "cuda":
        return _host_memory() - weights.nbytes - passing
    config = weights.config
    a_request = _step_bytes(config, config.block_size) + 4 * (config.block_size + 1) * config.tap_width
    return card_memory(device)[0] - passing - min(least.scratch_slot, MAX_GRAPH_BATCH) * a_request


def _host_memory() -> int:
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _step_bytes(config: Config, depth: int) -> int:
    """A request's share of a step's temporaries."""
    return _LOGIT_COPIES * 4 * depth * config.draft_vocab_size


def passing_needs(weights: Weights) -> dict[str, int]:
    """Bytes that must be free beside the resident ones."""
    layout = weights.layout
    needs = {"self-check": weights.matrix_outline(layout.head).nbytes, "working memory": _WORKING_BYTES}
    if layout.markov and layout.markov.projection in layout.linears:  # a card holds it decoded
        needs["working memory"] += torch.bfloat16.itemsize * math.prod(
            layout.linears[layout.markov.projection]
        )
    return needs


def require_room(device: torch.device, needs: dict[str, int]) -> None:
    """Refuses before anything is read, rather than running out of memory minutes later."""
    if device.type == "cuda":
        free, total = card_memory(device)
        room = f"{free >> 20:,} of {total >> 20:,} MiB are free"
    elif device.type == "cpu":
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room = f"the machine has {free >> 20:,} MiB"
    else:
        return
    if sum(needs.values()) > free:
        parts = ", ".join(f"{name} {size >> 20:,}" for name, size in needs.items() if size)
        fixed = sum(size for name, size in needs.items() if name not in ("windows", "pages"))
        advice = "; lower --slots, --window or --pool-mib" if fixed < free else ""
        raise ValueError(
            f"the drafter won't fit {device}: it needs {sum(needs.values()) >> 20:,} MiB ({parts}), "
            f"and {room}{advice}"
        )


def largest_graph_batch(weights: Weights, slots: int, depth: int, device: torch.device) -> int:
    """A request for each slot, unless the card has no room for such a step's temporaries."""
    wanted = min(slots, MAX_GRAPH_BATCH)
    if device.type != "cuda":
        return wanted
    spare = max(card_memory(device)[0] - sum(passing_needs(weights).values()), 0)
    fitting = _ALLOWED_BATCH + spare // _step_bytes(weights.config, depth)
    if fitting < wanted:
        log.warning("%s has room for graphs of only %d requests; larger steps will be split", device, fitting)
    return min(fitting, wanted)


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

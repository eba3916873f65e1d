"""The process around one server: its options, its log, its signals and its exit code."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from threading import Thread
from typing import TYPE_CHECKING, Any

from ...protocol.endpoints import DEFAULT_ENDPOINT, parse_endpoint
from ...protocol.window import PAGE_ROWS
from ..descriptors import raise_descriptor_limit
from ..faults import DeviceFault
from ..monitor import Monitor
from ..server import Server
from .logs import replica_label, start_logging

if TYPE_CHECKING:
    from ...drafter import Drafter

log = logging.getLogger("dspark.server")

DEVICE_FAULT_EXIT = 70  # apart from bad input's 1, so that a service manager can tell them apart
_ORPHAN_GRACE = 5.0
_BEAT_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    checkpoint: str
    loading: dict[str, Any]  # keywords of `Drafter.load`
    batch_sizes: Sequence[int] | None
    depths: Sequence[int] | None
    n_outs: Sequence[int] | None
    calibration: str | None
    self_check: bool
    key: str | None
    allow: Sequence[str]
    insecure: bool
    idle_timeout: float
    grace: float
    threads: int | None
    log_level: str
    log_format: str
    exit_with_stdin: bool
    json: bool
    # These differ between replicas.
    bind: str = DEFAULT_ENDPOINT
    device: str | None = None
    device_users: int = 1  # replicas
    metrics: str | None = None
    replica: int | None = None  # its number, under a supervisor

    @property
    def label(self) -> str:
        return replica_label(self.replica)


def run_replica(
    settings: Settings,
    on_ready: Callable[[dict[str, Any]], None],
    on_beat: Callable[[], object] = lambda: None,
) -> int:
    """Serves, and returns the exit code. `on_ready` gets what `--json` prints; `on_beat` shows life."""
    prepare_process(settings)
    with ExitStack() as cleanup:
        monitor = Monitor(settings.metrics) if settings.metrics else None
        if monitor:
            cleanup.callback(monitor.close)
        server = Server(
            _load(settings),
            settings.bind,
            key=settings.key,
            allow=settings.allow,
            insecure=settings.insecure,
            idle_timeout=settings.idle_timeout,
            calibration=settings.calibration,
        )
        cleanup.enter_context(server)
        on_stop_signal(partial(_end, server, settings))
        if monitor:
            monitor.watch(server.metrics)
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch's objects, for longer than a deadline
        _announce(server, monitor, settings)
        where = {"endpoint": server.endpoint, "metrics": monitor and monitor.url, "pid": os.getpid()}
        on_ready({**where, "info": asdict(server.info)})
        Thread(target=_watch_loop, args=(server, on_beat), name="dspark-watchdog", daemon=True).start()
        try:
            server.serve_forever()
        except DeviceFault:
            log.exception("exiting after a device fault")
            return DEVICE_FAULT_EXIT
    log.info("stopped")
    return 0


def _end(server: Server, settings: Settings, number: int) -> None:
    """systemd signals a supervisor's replicas too, so for them a second SIGTERM is no sign of haste."""
    is_repeat = server.metrics.state == "draining" and settings.replica is None
    if number == signal.SIGTERM and not is_repeat:
        server.drain(settings.grace)
    else:
        server.stop()


def _watch_loop(server: Server, on_beat: Callable[[], object]) -> None:
    """Ends a process whose batch never returns. One look could be just after the whole process was paused."""
    looks = 0
    while (state := server.metrics.state) != "stopping":
        looks = looks + 1 if state == "stuck" else 0
        if looks > 1:
            log.error("exiting, because the drafter has stopped answering")
            os._exit(DEVICE_FAULT_EXIT)
        with suppress(OSError):
            on_beat()
        time.sleep(_BEAT_SECONDS)


def on_stop_signal(action: Callable[[int], object]) -> None:
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    for number in (signal.SIGTERM, signal.SIGINT, *hangup):
        signal.signal(number, lambda received, _: action(received))


def prepare_process(settings: Settings) -> None:
    start_logging(settings.log_level, settings.log_format, settings.replica)
    raise_descriptor_limit()
    on_stop_signal(lambda _: _abandon_start())
    if settings.exit_with_stdin:
        exit_after(_read_stdin_to_its_end)


def exit_after(wait: Callable[[], object]) -> None:
    """Stops this process, with no drain, once `wait`, which runs in a thread, returns."""

    def watch() -> None:
        wait()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_ORPHAN_GRACE)
        os._exit(1)

    Thread(target=watch, name="dspark-parent", daemon=True).start()


def _abandon_start() -> None:
    """Until it serves there is nothing to save, and an exception could be swallowed inside an import."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(0)


def _read_stdin_to_its_end() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass


def _load(settings: Settings) -> "Drafter":
    import torch

    from ...drafter import Drafter
    from ...drafter.loading import CARD_POOL_SHARE, POOL_SHARE

    if settings.threads:
        torch.set_num_threads(settings.threads)
    started = time.monotonic()
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    log.info("loading %s on %s", settings.checkpoint, device)
    is_watched = sys.stderr.isatty() and settings.log_format == "text"
    progress = is_watched and not settings.label and log.isEnabledFor(logging.INFO)
    loading = dict(settings.loading)
    if loading.get("pool_share") is None:
        share = CARD_POOL_SHARE if device.startswith("cuda") else POOL_SHARE
        loading["pool_share"] = share / settings.device_users
    drafter = Drafter.load(settings.checkpoint, device, progress=progress, **loading)
    # A client may ask for a whole block whatever --n-outs says, and must not get an eager step.
    n_outs = settings.n_outs and (*settings.n_outs, *(settings.depths or drafter.probe.config.default_depths))
    drafter.capture(batch_sizes=settings.batch_sizes, depths=settings.depths, n_outs=n_outs, sampled=True)
    if settings.self_check:
        drafter.self_check()
    memory = ", ".join(f"{name} {size / 2**20:,.1f}" for name, size in drafter.memory_table().items())
    checked = "passed" if settings.self_check else "skipped"
    log.info("loaded in %.1f s; self-check %s; MiB: %s", time.monotonic() - started, checked, memory)
    log.info("the pool has room for %s rows", f"{drafter.pages.total * PAGE_ROWS:,}")
    return drafter


def _announce(server: Server, monitor: Monitor | None, settings: Settings) -> None:
    info = server.info
    if settings.key is None and not parse_endpoint(settings.bind, to_bind=True).is_private:
        log.warning(
            "no keys: whoever can reach %s can use it, and can read taps off the network", server.endpoint
        )
    if info.calibration:
        log.info("confidences are calibrated by %s", settings.calibration)
    if monitor:
        log.info("metrics at %s/metrics", monitor.url)
    summary = f"{info.family} {info.identity[:12]} on {info.device} ({info.backend}, {info.dtype})"
    slots = f"{info.slots} slots of {info.window:,} rows"
    log.info("ready on %s: %s, %s, depths %s", server.endpoint, summary, slots, list(info.depths))

"""The process around a server: its options, its log, its signals and its exit code."""

import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from threading import Thread
from typing import TYPE_CHECKING

from ..client import Limits
from ..protocol.endpoints import DEFAULT_ENDPOINT, Endpoint, parse_endpoint
from ..server import DeviceFault, Server
from ..server.calibration import read_calibration
from ..server.listener import Listener
from ..server.monitor import Monitor, parse_address
from ..server.sessions import check_idle_timeout

if TYPE_CHECKING:
    from ..drafter import Drafter

log = logging.getLogger("dspark.server")

DEVICE_FAULT_EXIT = 70  # apart from bad input's 1, so that a service manager can tell them apart
_ORPHAN_GRACE = 5.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Plain values only: a replica's process gets them as JSON."""

    checkpoint: str
    dtype: str | None
    kv_format: str | None
    slots: int
    batch_sizes: Sequence[int] | None
    depths: Sequence[int] | None
    n_outs: Sequence[int] | None
    max_model_len: int | None
    window: int | None
    target: str | None
    block_layout: str | None
    tap_ids: str | None
    exl3_backend: str
    markov_cache_mib: int
    calibration: str | None
    self_check: bool
    key: str | None
    allow: Sequence[str]
    insecure: bool
    idle_timeout: float
    threads: int | None
    log_level: str
    exit_with_stdin: bool
    json: bool
    # These differ between replicas.
    bind: str = DEFAULT_ENDPOINT
    device: str | None = None
    metrics: str | None = None
    label: str = ""


def serve(settings: Settings, devices: list[str], binds: list[str], metrics: list[str]) -> int:
    """Runs until told to stop, and returns the exit code."""
    check_idle_timeout(settings.idle_timeout)
    if settings.calibration:
        read_calibration(settings.calibration)  # a slip should not have to wait for the weights
    replicas = plan_replicas(settings, devices, binds, metrics)
    for replica in replicas:
        # Fail now rather than after loading. The real bind comes last, so that an open port means ready.
        Listener(
            replica.bind, Limits(), key=replica.key, allow=replica.allow, insecure=replica.insecure
        ).close()
    if len(replicas) == 1:
        return run_replica(replicas[0])
    from ._replicas import supervise

    _prepare_process(settings)
    return supervise(replicas)


def plan_replicas(
    settings: Settings, devices: list[str], binds: list[str], metrics: list[str]
) -> list[Settings]:
    count = max(1, len(devices))
    endpoints = [parse_endpoint(text, to_bind=True) for text in binds or [DEFAULT_ENDPOINT]]
    endpoints = _one_each(endpoints, count, "--bind")
    addresses = _one_each([parse_address(text) for text in metrics], count, "--metrics") if metrics else None
    return [
        replace(
            settings,
            device=devices[index] if devices else None,
            bind=str(endpoints[index]),
            metrics=str(addresses[index]).removeprefix("tcp://") if addresses else None,
            label=f"replica {index}: " if count > 1 else "",
        )
        for index in range(count)
    ]


def run_replica(settings: Settings) -> int:
    _prepare_process(settings)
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
        on_stop_signal(server.stop)
        if monitor:
            monitor.watch(server.metrics)
        _announce(server, monitor, settings)
        try:
            server.serve_forever()
        except DeviceFault:
            log.exception("exiting after a device fault")
            return DEVICE_FAULT_EXIT
    log.info("stopped")
    return 0


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


def _one_each(endpoints: list[Endpoint], count: int, option: str) -> list[Endpoint]:
    """One endpoint for several devices becomes consecutive ports, or PATH.0, PATH.1 and so on."""
    if len(endpoints) == 1 and count > 1:
        address, port = endpoints[0]
        if port is None:
            return [Endpoint(f"{address}.{index}", None) for index in range(count)]
        return [Endpoint(address, port and port + index) for index in range(count)]
    if len(endpoints) != count:
        raise ValueError(
            f"{option} has {len(endpoints)} addresses for {count} device(s); give one, or one for each"
        )
    fixed = [endpoint for endpoint in endpoints if endpoint.port != 0]
    if len(set(fixed)) < len(fixed):
        raise ValueError(f"{option} names the same address twice")
    return endpoints


def _prepare_process(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {settings.label}%(message)s"))
    root = logging.getLogger("dspark")
    root.handlers, root.propagate = [handler], False
    root.setLevel(settings.log_level.upper())
    on_stop_signal(_abandon_start)
    if settings.exit_with_stdin:
        Thread(target=_exit_with_stdin, name="dspark-stdin", daemon=True).start()


def _abandon_start() -> None:
    """Until it serves there is nothing to save, and an exception could be swallowed inside an import."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(0)


def _exit_with_stdin() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE)
    os._exit(1)


def _load(settings: Settings) -> "Drafter":
    import torch

    from ..drafter import Drafter

    if settings.threads:
        torch.set_num_threads(settings.threads)
    started = time.monotonic()
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    log.info("loading %s on %s", settings.checkpoint, device)
    drafter = Drafter.load(
        settings.checkpoint,
        device=device,
        dtype=getattr(torch, settings.dtype) if settings.dtype else None,
        kv_format=settings.kv_format,
        slots=settings.slots,
        max_model_len=settings.max_model_len,
        window=settings.window,
        target=settings.target,
        block_layout=settings.block_layout,
        tap_ids=settings.tap_ids,
        exl3_backend=settings.exl3_backend,
        markov_cache_mib=settings.markov_cache_mib,
        progress=sys.stderr.isatty() and not settings.label and log.isEnabledFor(logging.INFO),
    )
    # A client may ask for a whole block whatever --n-outs says, and must not get an eager step.
    block = drafter.info.block_size
    n_outs = settings.n_outs and (*settings.n_outs, *(settings.depths or (max(block - 1, 1), block)))
    drafter.capture(batch_sizes=settings.batch_sizes, depths=settings.depths, n_outs=n_outs, sampled=True)
    if settings.self_check:
        drafter.self_check()
    memory = ", ".join(f"{name} {size / 2**20:,.1f}" for name, size in drafter.memory_table().items())
    checked = "passed" if settings.self_check else "skipped"
    log.info("loaded in %.1f s; self-check %s; MiB: %s", time.monotonic() - started, checked, memory)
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
    if settings.json:
        line = {"endpoint": server.endpoint, "metrics": monitor and monitor.url, "pid": os.getpid()}
        print(json.dumps({**line, "info": asdict(info)}), flush=True)

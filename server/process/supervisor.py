"""A process for each device, so that they load in parallel and one card's fault spares the others."""

import json
import logging
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from functools import partial
from math import inf
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any

from ...protocol.endpoints import DEFAULT_ENDPOINT, Endpoint, parse_endpoint
from ...protocol.info import Limits
from ...protocol.scrapes import parse_address
from ...protocol.text import harmless
from ..calibration import read_calibration
from ..draining import check_grace
from ..listener import Listener
from ..sessions import check_idle_timeout
from .logs import start_logging
from .replica import Settings, exit_after, on_stop_signal, prepare_process, run_replica

log = logging.getLogger("dspark.server")

_TICK = 0.1
_FIRST_RESTART_DELAY = 1.0
_MAX_RESTART_DELAY = 60.0
_STOP_GRACE = 10.0
_FROZEN_SECONDS = 15.0  # without a beat
_SPAWN = multiprocessing.get_context("spawn")  # a fork would inherit this process's threads and sockets


def serve(settings: Settings, devices: list[str], binds: list[str], metrics: list[str]) -> int:
    """Runs until told to stop, and returns the exit code."""
    if settings.log_format == "text":
        return _serve(settings, devices, binds, metrics)
    start_logging(settings.log_level, settings.log_format, None)
    try:
        return _serve(settings, devices, binds, metrics)
    except (ValueError, OSError) as error:
        log.error("%s", error)
    except Exception:
        log.exception("exiting after an error")
    return 1


def _serve(settings: Settings, devices: list[str], binds: list[str], metrics: list[str]) -> int:
    check_idle_timeout(settings.idle_timeout)
    check_grace(settings.grace)
    if settings.calibration:
        read_calibration(settings.calibration)  # a slip should not have to wait for the weights
    replicas = plan_replicas(settings, devices, binds, metrics)
    for replica in replicas:
        # Fail now rather than after loading. The real bind comes last, so that an open port means ready.
        Listener(
            replica.bind, Limits(), key=replica.key, allow=replica.allow, insecure=replica.insecure
        ).close()
    if len(replicas) == 1:
        return run_replica(replicas[0], partial(_print_ready, settings))
    prepare_process(settings)
    return _supervise(replicas)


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
            device_users=devices.count(devices[index]) if devices else 1,
            bind=str(endpoints[index]),
            metrics=str(addresses[index]).removeprefix("tcp://") if addresses else None,
            replica=index if count > 1 else None,
        )
        for index in range(count)
    ]


def _one_each(endpoints: list[Endpoint], count: int, option: str) -> list[Endpoint]:
    """One endpoint for several devices becomes consecutive ports, or PATH.0, PATH.1 and so on."""
    if len(endpoints) == 1 and count > 1:
        address, port, _ = endpoints[0]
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


def _print_ready(settings: Settings, line: dict[str, Any]) -> None:
    if settings.json:
        print(json.dumps(line), flush=True)


class _Replica:
    """Its process sends a message on `pipe` when it is ready, then None as a beat, until it ends."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.was_ready = False
        self._delay = _FIRST_RESTART_DELAY
        self.start()

    def start(self) -> None:
        self.pipe, far_end = _SPAWN.Pipe(duplex=False)
        with far_end:
            self.process = _SPAWN.Process(target=_run_child, args=(self.settings, far_end))
            self.process.start()
        self.restart_at, self._started_at = inf, monotonic()
        self._silent_ticks: int | None = None  # None while it loads

    @property
    def is_serving(self) -> bool:
        return self._silent_ticks is not None or (not self.pipe.closed and self.pipe.poll())

    def read(self) -> int | None:
        """Returns its exit code if it has ended."""
        try:
            line = self.pipe.recv()
        except (EOFError, OSError):  # the latter if it died in mid-message
            return self.reap(_STOP_GRACE)
        self._silent_ticks = 0
        if line is None:
            return None
        # Keep a port that was picked for it, or clients could not find it after a restart.
        self.settings, self.was_ready = replace(self.settings, bind=line["endpoint"]), True
        _print_ready(self.settings, line)
        return None

    def kill_if_frozen(self) -> None:
        """Counts ticks and not seconds, which would include a pause of this process too."""
        if self._silent_ticks is not None and not self.pipe.closed:
            self._silent_ticks += 1
            if self._silent_ticks * _TICK > _FROZEN_SECONDS:
                log.error("%sshowed no life for %g s; killing it", self.settings.label, _FROZEN_SECONDS)
                self._silent_ticks = None
                self.process.kill()

    def schedule_restart(self) -> float:
        if monotonic() - self._started_at > 10 * _MAX_RESTART_DELAY:
            self._delay = _FIRST_RESTART_DELAY
        delay, self._delay = self._delay, min(2 * self._delay, _MAX_RESTART_DELAY)
        self.restart_at = monotonic() + delay
        return delay

    def send_signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def reap(self, grace: float) -> int | None:
        self.process.join(grace)
        self.process.kill()  # does nothing if it has ended
        self.process.join()
        self.pipe.close()
        return self.process.exitcode


def _run_child(settings: Settings, pipe: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    exit_after(parent.join)
    try:
        sys.exit(run_replica(replace(settings, exit_with_stdin=False), pipe.send, partial(pipe.send, None)))
    except Exception as error:
        is_plain = isinstance(error, ValueError | OSError)
        if settings.log_format == "json":
            log.error("%s", error, exc_info=not is_plain)
            sys.exit(1)
        if is_plain:
            sys.exit(f"error: {settings.label}{harmless(str(error))}")
        raise


def _supervise(plans: list[Settings]) -> int:
    """A replica that cannot start ends them all. One that dies later is started again."""
    os.environ["PYTHONSAFEPATH"] = "1"  # or a child would begin by importing from the current folder
    stop_signals: list[int] = []
    on_stop_signal(stop_signals.append)
    replicas: list[_Replica] = []
    ticked_at = monotonic()
    try:
        replicas.extend(map(_Replica, plans))
        while not stop_signals:
            ready = wait([replica.pipe for replica in replicas if not replica.pipe.closed], _TICK)
            if is_tick := monotonic() >= ticked_at + _TICK:
                ticked_at = monotonic()
            for replica in replicas:
                label = replica.settings.label
                if is_tick:
                    replica.kill_if_frozen()
                if monotonic() >= replica.restart_at:
                    replica.start()
                elif replica.pipe in ready and (code := replica.read()) is not None and not stop_signals:
                    if not replica.was_ready:
                        log.error("%scould not start on %s; stopping", label, replica.settings.device)
                        return 1
                    log.error("%sexited with %d; restarting in %g s", label, code, replica.schedule_restart())
        if stop_signals == [signal.SIGTERM]:
            _drain(replicas, plans[0].grace, stop_signals)
    finally:
        deadline = monotonic() + _STOP_GRACE
        for replica in replicas:
            # One that is still starting may have no handler for SIGINT yet, and has nothing to drain.
            replica.send_signal(signal.SIGINT if replica.is_serving else signal.SIGTERM)
        for replica in replicas:
            replica.reap(max(0.0, deadline - monotonic()))
    return 0


def _drain(replicas: list[_Replica], grace: float, stop_signals: list[int]) -> None:
    """Returns when all have ended, the grace is over, or another signal has come."""
    deadline = monotonic() + grace
    for replica in replicas:
        replica.send_signal(signal.SIGTERM)
    while len(stop_signals) == 1 and monotonic() < deadline:
        if not (running := [each.process.sentinel for each in replicas if each.process.is_alive()]):
            return
        wait(running, _TICK)

"""A process for each device, so that they load in parallel and one card's fault spares the others."""

import json
import logging
import os
import selectors
import subprocess
import sys
from dataclasses import asdict, replace
from math import inf
from time import monotonic

from ...protocol.endpoints import DEFAULT_ENDPOINT, Endpoint, parse_endpoint
from ...protocol.info import Limits
from ..calibration import read_calibration
from ..listener import Listener
from ..monitor import parse_address
from ..sessions import check_idle_timeout
from .replica import Settings, on_stop_signal, prepare_process, run_replica

log = logging.getLogger("dspark.server")

_TICK = 0.1
_FIRST_RESTART_DELAY = 1.0
_MAX_RESTART_DELAY = 60.0
_STOP_GRACE = 10.0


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
    prepare_process(settings)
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


class _Replica:
    def __init__(self, settings: Settings, selector: selectors.BaseSelector) -> None:
        self.settings = settings
        self.was_ready = False
        self.start_at = 0.0
        self.process: subprocess.Popen[bytes] | None = None
        self._selector = selector
        self._delay = _FIRST_RESTART_DELAY
        self._started_at = 0.0
        self._output = b""

    def start(self) -> None:
        """It exits with its stdin, which only we hold, and says on its stdout when it is ready."""
        settings = json.dumps(asdict(replace(self.settings, exit_with_stdin=True, json=True)))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, settings], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.process.stdout
        self._selector.register(self.process.stdout, selectors.EVENT_READ, self)
        self.start_at, self._started_at, self._output = inf, monotonic(), b""

    def read(self, descriptor: int) -> int | None:
        """Takes what it printed. Returns its exit code once it has ended."""
        if not (data := os.read(descriptor, 65536)):
            return self.reap(_STOP_GRACE)
        *lines, self._output = (self._output + data).split(b"\n")
        for line in lines:
            if line.startswith(b'{"endpoint"'):
                # Keep a port that was picked for it, or clients could not find it after a restart.
                self.settings = replace(self.settings, bind=json.loads(line)["endpoint"])
                self.was_ready = True
                if self.settings.json:
                    print(line.decode(), flush=True)
        return None

    def schedule_restart(self) -> float:
        if monotonic() - self._started_at > 10 * _MAX_RESTART_DELAY:
            self._delay = _FIRST_RESTART_DELAY
        delay, self._delay = self._delay, min(2 * self._delay, _MAX_RESTART_DELAY)
        self.start_at = monotonic() + delay
        return delay

    def reap(self, grace: float) -> int:
        process, self.process = self.process, None
        assert process
        self._selector.unregister(process.stdout)  # type: ignore[arg-type]
        with process:
            try:
                return process.wait(grace)
            except subprocess.TimeoutExpired:
                process.kill()
                return process.wait()


def supervise(plans: list[Settings]) -> int:
    """A replica that cannot start ends them all. One that dies later is started again."""
    stop_signals: list[bool] = []
    on_stop_signal(lambda: stop_signals.append(True))
    with selectors.DefaultSelector() as selector:
        replicas = [_Replica(settings, selector) for settings in plans]
        try:
            while not stop_signals:
                for replica in replicas:
                    if monotonic() >= replica.start_at:
                        replica.start()
                for key, _ in selector.select(_TICK):
                    replica = key.data
                    if (code := replica.read(key.fd)) is None or stop_signals:
                        continue
                    label = replica.settings.label
                    if not replica.was_ready:
                        log.error("%scould not start on %s; stopping", label, replica.settings.device)
                        return 1
                    log.error("%sexited with %d; restarting in %g s", label, code, replica.schedule_restart())
        finally:
            _stop(replicas)
    return 0


def _stop(replicas: list[_Replica]) -> None:
    deadline = monotonic() + _STOP_GRACE
    for replica in replicas:
        if replica.process:
            replica.process.terminate()
    for replica in replicas:
        if replica.process:
            replica.reap(max(0.0, deadline - monotonic()))


if __name__ == "__main__":
    given = Settings(**json.loads(sys.argv[1]))
    try:
        sys.exit(run_replica(given))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {given.label}{error}")

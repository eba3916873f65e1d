"""The clients' public keys, read again whenever their files change."""

import logging
from collections.abc import Sequence
from pathlib import Path
from threading import Event, Thread
from time import monotonic

from ..protocol.keys import PathLike, read_public_keys

log = logging.getLogger("dspark.server")

_READ_EVERY_SECONDS = 1.0
_QUIET_SECONDS = 10.0
_REMIND_SECONDS = 60.0


class AllowList:
    """Contents are compared, since a swap of links, as in a mounted Secret, need change no file's time."""

    def __init__(self, paths: Sequence[PathLike]) -> None:
        absolute = (Path(path).expanduser().absolute() for path in paths)  # their links stay unresolved
        self._by_path = {path: frozenset(read_public_keys(path)) for path in absolute}
        self.keys = frozenset[bytes]().union(*self._by_path.values())
        self.revocations = 0  # changes that took a key away
        self.is_stale = False  # a path is unusable, and its last good keys stand
        self._readings: dict[Path, frozenset[bytes] | str] = {
            path: keys for path, keys in self._by_path.items() if path.is_file() or path.is_dir()
        }  # a pipe can be read only once
        self._quiet_until = self._remind_at = 0.0
        self._closed = Event()

    def watch(self) -> None:
        """In a thread, so that a slow disk delays no step."""
        Thread(target=self._keep_reading, name="dspark-allow", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's authenticator asks this of each new connection."""
        is_allowed = key in self.keys
        if not is_allowed and monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _QUIET_SECONDS
            log.warning("refused a client whose public key is not allowed: %s", key.decode())
        return is_allowed

    def read_again(self) -> None:
        """A reading counts once the next one agrees, so that a file caught half written cuts nobody off."""
        before, self._readings = self._readings, {path: _read(path) for path in self._readings}
        if self._readings != before:
            return
        errors = [reading for reading in before.values() if isinstance(reading, str)]
        if errors and (not self.is_stale or monotonic() >= self._remind_at):
            self._remind_at = monotonic() + _REMIND_SECONDS
            log.error("keeping the keys that were last read there: %s", "; ".join(errors))
        elif self.is_stale and not errors:
            log.info("the allowed keys can be read again")
        self.is_stale = bool(errors)
        self._by_path |= {path: reading for path, reading in before.items() if not isinstance(reading, str)}
        old, new = self.keys, frozenset[bytes]().union(*self._by_path.values())
        if new != old:
            log.info("the allowed keys changed: %d added, %d revoked", len(new - old), len(old - new))
            self.keys = new
            self.revocations += bool(old - new)

    def _keep_reading(self) -> None:
        while not self._closed.wait(_READ_EVERY_SECONDS):
            self.read_again()


def _read(path: Path) -> frozenset[bytes] | str:
    """The keys, or why there are none."""
    try:
        return frozenset(read_public_keys(path))
    except (OSError, ValueError) as error:
        return str(error)

"""The file of one card's choices. It is only a cache: whatever is wrong with it costs a new measurement."""

import hashlib
import json
import logging
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

log = logging.getLogger("dspark.exl3")

FORMAT_VERSION = 1
_MOST_BYTES = 16 << 20


class Verdict(NamedTuple):
    winner: str
    microseconds: dict[str, float]  # the median of each contender that was timed, the default first


def describe_machine(device: torch.device) -> dict[str, str]:
    """All that a measurement depends on, but for the product."""
    import triton
    from torch.utils.collect_env import get_nvidia_driver_version, run

    card = torch.cuda.get_device_properties(device)
    sources = sorted(Path(__file__).parents[1].glob("backends/triton/**/*.py"))
    return {
        "card": f"{card.name}, {card.multi_processor_count} multiprocessors",
        "driver": get_nvidia_driver_version(run) or "unknown",
        "triton": triton.__version__,
        "kernels": _digest(b"".join(map(Path.read_bytes, sources))),
    }


class Store:
    """With `afresh` it knows no earlier choice, and replaces those that it makes again."""

    def __init__(self, machine: dict[str, str], *, afresh: bool = False) -> None:
        self.header = {"format_version": FORMAT_VERSION, "machine": machine}
        self.made: dict[str, Verdict] = {}
        self.path: Path | None = None  # None once it proves that choices can't be saved
        card = "-".join(re.findall(r"[a-z0-9]+", machine["card"].lower()))
        try:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            self.path = (
                cache / "dspark" / "tuning" / f"{card}-{_digest(json.dumps(self.header).encode())}.json"
            )
        except RuntimeError:
            log.warning("tuning won't be saved: this user has no home folder, and XDG_CACHE_HOME is not set")
        self._earlier = {} if afresh else self._read()

    @property
    def is_empty(self) -> bool:
        return not (self.made or self._earlier)

    def winner(self, key: str) -> str | None:
        return self.made[key].winner if key in self.made else self._earlier.get(key, {}).get("winner")

    def save(self, key: str, verdict: Verdict) -> None:
        """Adds this process's choices to the file's, and swaps the file whole.

        It takes no lock. Of two writers at one instant, one loses its newest choices until it next saves.
        """
        self.made[key] = verdict
        if self.path is None:
            return
        choices = self._read() | {key: verdict._asdict() for key, verdict in self.made.items()}
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({**self.header, "choices": choices}, indent=1), encoding="utf-8")
            draft.replace(self.path)
        except OSError as error:
            log.warning("tuning can't be saved, so the next start repeats it (%s); set XDG_CACHE_HOME", error)
            self.path = None
            with suppress(OSError):
                draft.unlink()

    def _read(self) -> dict[str, dict[str, Any]]:
        if self.path is None:
            return {}
        try:
            if self.path.stat().st_size > _MOST_BYTES or not self.path.is_file():
                raise ValueError(f"it is not a file of at most {_MOST_BYTES >> 20} MiB")
            stored = json.loads(self.path.read_bytes())
            choices = stored.pop("choices")
            if stored == self.header:
                return {key: choice for key, choice in choices.items() if isinstance(choice["winner"], str)}
            problem = "it is of another format or machine"
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"{type(error).__name__}: {error}"
        log.warning("ignoring the tuning file %s (%s)", self.path, problem)
        return {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]

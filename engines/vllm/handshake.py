"""Settles the plan at start-up: from the sidecar, or without one from a file that describes its drafter."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...client import ServerInfo
from ...protocol.reading import MIB, failure, read_json
from ...protocol.writing import Output
from ..connection import HANDSHAKE_SECONDS
from ..fit import TargetShape, served_drafts
from .setup import Options, Plan

logger = logging.getLogger("dspark.engines")

_VERSION = 1
_STARTUP_SECONDS = 120.0
_SAVED = Output("a saved handshake", lambda _: True)  # its folder is ours, so a damaged one is replaced

_Size = Annotated[int, Meta(gt=0)]


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    """What vLLM must know of a drafter before it loads, under the keys of `dspark inspect --json`."""

    version: Annotated[int, Meta(le=_VERSION)] = _VERSION
    hidden_size: _Size
    vocab_size: _Size
    tap_layers: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)]
    drafts: _Size
    window: _Size
    target_layers: _Size | None = None
    target: str | None = None


def negotiate(
    options: Options, target: TargetShape, num_drafts: int | None, saved: Path | None = None
) -> Plan:
    """Refuses a drafter that doesn't fit. The handshake is kept in `saved`, for a start without a sidecar.

    That is a last resort, after the whole wait: the sidecar that is coming up may run another drafter.
    """
    given = _plan(read_outline(options.drafter), target, num_drafts) if options.drafter else None
    seconds = options.startup_timeout or (HANDSHAKE_SECONDS if given else _STARTUP_SECONDS)
    logger.info("waiting up to %g s for the sidecar at %s", seconds, options.endpoint)
    try:
        with options.connect() as client:  # closed before vLLM forks
            info = client.wait_ready(seconds)
    except TimeoutError as error:
        if not given:
            if not (saved and saved.exists()):
                raise TimeoutError(
                    f"{error}. vLLM cannot start until a sidecar has said which layers to tap; "
                    "startup_timeout in speculator_options sets the wait, and drafter spares it"
                ) from None
            given = _plan(read_outline(saved), target, num_drafts)
        text = "%s. Starting without it, with the layers %s from %s; drafting begins when it answers"
        logger.warning(text, error, list(given.layers), options.drafter or saved)
        return given
    plan = given or _plan(_outline_of(info), target, num_drafts)
    plan.check(info)
    if saved:
        with suppress(OSError):  # a read-only cache costs only the fallback
            _SAVED.write(saved, msgspec.json.encode(_outline_of(info)))
    return plan


def saved_path(cache: str, model: str, options: Options) -> Path:
    key = json.dumps([model, options.endpoint, options.identity]).encode()
    return Path(cache, "dspark", f"handshake-{hashlib.sha256(key).hexdigest()[:16]}.json")


def read_outline(path: str | Path) -> Outline:
    try:
        document: Any = read_json(path, MIB)
        if isinstance(document, dict) and "info" in document:
            return _outline_of(msgspec.convert(document["info"], ServerInfo))
        return msgspec.convert(document, Outline)
    except (OSError, ValueError) as error:
        cause = failure(f"read the drafter's description {path}", error)
        makers = "`dspark inspect CHECKPOINT --json` or `dspark stats ENDPOINT --json`"
        raise type(cause)(f"{cause}. Such a file is the output of {makers}") from None


def _outline_of(info: ServerInfo) -> Outline:
    shared = ("hidden_size", "vocab_size", "tap_layers", "window", "target_layers", "target")
    return Outline(drafts=served_drafts(info), **{name: getattr(info, name) for name in shared})


def _plan(outline: Outline, target: TargetShape, num_drafts: int | None) -> Plan:
    target.check(outline)
    layers = tuple(sorted(set(outline.tap_layers)))  # the order in which vLLM returns them
    plan = Plan(target=target, layers=layers, num_drafts=num_drafts or outline.drafts, window=outline.window)
    plan.check_drafts(outline.drafts)
    return plan

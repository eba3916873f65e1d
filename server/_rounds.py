"""Applies step messages to the windows, with as few replays as their order allows."""

import logging
from dataclasses import dataclass, field
from math import isfinite
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..client._protocol import ServerInfo, Status, held_after
from ._faults import DeviceFault
from ._messages import Entry, Refusal, StepMessage, read_taps
from ._sessions import Request, Session, Sessions

if TYPE_CHECKING:
    from ..drafter import Drafter

log = logging.getLogger("dspark.server")

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class _Ask(NamedTuple):
    slot: int
    anchor: int
    last_position: int
    message: StepMessage
    result: dict[str, Any]


@dataclass(slots=True)
class _Wave:
    """Entries with distinct slots, which can therefore go to the device together."""

    members: dict[int, tuple[Session, str, StepMessage, dict[str, Any]]] = field(default_factory=dict)
    resets: list[int] = field(default_factory=list)
    tap_slots: list[int] = field(default_factory=list)
    tap_positions: list[int] = field(default_factory=list)
    taps: list[torch.Tensor] = field(default_factory=list)
    asks: dict[int, list[_Ask]] = field(default_factory=dict)  # by depth


class Rounds:
    """`add` messages, then `flush`; their results are complete after that."""

    def __init__(self, drafter: "Drafter", info: ServerInfo, sessions: Sessions) -> None:
        self.replays: list[tuple[int, float]] = []  # batch size and seconds, until the metrics take them
        self._drafter, self._info, self._sessions = drafter, info, sessions
        self._width = info.tap_width
        self._wave = _Wave()

    def add(self, session: Session, message: StepMessage, now: float) -> None:
        for name in message.releases:
            self._sessions.release(session, name)
        for entry in message.entries:
            try:
                result = self._admit(session, message, entry, now)
            except Refusal as refusal:
                log.debug("session %d: request %r: %s", session.number, entry.request, refusal.detail)
                result = {"status": refusal.status, "detail": refusal.detail}
            message.results.append(result)

    def flush(self) -> None:
        wave = self._wave
        if not wave.members:
            return
        self._wave = _Wave()
        try:
            seconds = self._run(wave)
        except ValueError:
            # The drafter refused what passed our checks. Its device is fine, but these windows are in doubt.
            log.exception("the drafter refused a step")
            for session, name, _, result in wave.members.values():
                self._sessions.release(session, name)
                result.clear()
                result.update(status=Status.FAILED, detail="the drafter refused the step")
            return
        except Exception as error:
            raise DeviceFault(f"the drafter failed: {type(error).__name__}: {error}") from error
        previous = None
        for _, _, message, _ in wave.members.values():
            if message is not previous:
                message.drafter_seconds += seconds
            previous = message

    def _admit(self, session: Session, message: StepMessage, entry: Entry, now: float) -> dict[str, Any]:
        info = self._info
        bits, format = read_taps(entry, info, self._width)
        request = self._find(session, entry, now)
        wave, slot = self._wave, request.slot
        before = range(0) if entry.opens else request.held
        held = request.held = held_after(before, entry.position, entry.rows, info.window)
        request.used_at = now
        result: dict[str, Any] = {"status": Status.OK, "held": (held.start, held.stop)}
        wave.members[slot] = (session, entry.request, message, result)
        # The drafter sees only rows, so it cannot know of an entry that rewinds or jumps without any.
        if not before.start < entry.position <= before.stop:
            wave.resets.append(slot)
        if rows := len(bits):
            wave.taps.append(torch.frombuffer(bits, dtype=_DTYPES[format.name]).view(rows, self._width))
            wave.tap_slots += [slot] * rows
            wave.tap_positions += range(held.stop - rows, held.stop)
        if entry.anchor is not None:
            depth = message.depth or info.block_size
            if depth not in info.depths or (message.n_out or 0) > depth:
                detail = f"the captured depths are {list(info.depths)}, and n_out cannot exceed the depth"
                result.update(status=Status.UNSUPPORTED_DEPTH, detail=detail)
                return result
            if len(held) < min(info.window, held.stop):
                result["status"] = Status.PARTIAL
            wave.asks.setdefault(depth, []).append(_Ask(slot, entry.anchor, held.stop - 1, message, result))
        return result

    def _find(self, session: Session, entry: Entry, now: float) -> Request:
        """The entry's request, with a slot that the current wave does not touch."""
        request = session.requests.get(entry.request)
        if request is not None and request.slot in self._wave.members:
            self.flush()
            request = session.requests.get(entry.request)
        if request is None:
            if not entry.opens:
                raise Refusal(Status.UNKNOWN_REQUEST, "the request was never opened, was released or expired")
            request = self._sessions.open_request(session, entry.request, now)
            if request.slot in self._wave.members:  # its last owner's step is still to run
                self.flush()
                return self._find(session, entry, now)
        return request

    def _run(self, wave: _Wave) -> float:
        drafter, taps, total = self._drafter, wave.taps, 0.0
        if len(taps) > 1 and len({rows.dtype for rows in taps}) > 1:
            taps = [rows.float() for rows in taps]
        if wave.resets or not wave.asks:
            started = perf_counter()
            if wave.resets:
                drafter.reset_slots(wave.resets)
            if taps and not wave.asks:
                drafter.insert(
                    wave.tap_slots, wave.tap_positions, taps[0] if len(taps) == 1 else torch.cat(taps)
                )
            total = perf_counter() - started
        for depth, asks in wave.asks.items():
            slots, anchors, last_positions, messages, _ = map(list, zip(*asks, strict=True))
            lengths = [message.n_out for message in messages]
            n_out = None if None in lengths else max(lengths)
            started = perf_counter()
            if taps:
                output = drafter.step(
                    slots,
                    anchors,
                    last_positions,
                    tap_slots=wave.tap_slots,
                    tap_positions=wave.tap_positions,
                    taps=taps,
                    depth=depth,
                    n_out=n_out,
                ).cpu()
                taps = []
            else:
                output = drafter.draft(slots, anchors, last_positions, depth=depth, n_out=n_out).cpu()
            seconds = perf_counter() - started
            self.replays.append((len(asks), seconds))
            total += seconds
            _fill_results(asks, output)
        return total


def _fill_results(asks: list[_Ask], output: Any) -> None:
    columns = (
        output.ids.tolist(),
        output.confidences.tolist(),
        output.margins.tolist(),
        output.finite.tolist(),
    )
    for ask, ids, confidences, margins, is_finite in zip(asks, *columns, strict=True):
        result, count = ask.result, ask.message.n_out
        confidences, margins = confidences[:count], margins[:count]
        if not is_finite or not isfinite(sum(confidences) + sum(margins)):
            result.update(status=Status.NON_FINITE, detail="the drafter's output was NaN or infinite")
            continue
        result["ids"], result["confidences"] = ids[:count], confidences
        if ask.message.margins:
            result["margins"] = margins

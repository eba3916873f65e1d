"""Applies step messages to the windows, with as few replays as their order allows."""

import logging
from math import isfinite
from time import perf_counter
from typing import Any

import torch
from msgspec import Struct

from ..drafter import Drafter, DraftOutput
from ..protocol.arguments import DraftSampling
from ..protocol.info import ServerInfo
from ..protocol.messages import Entry, Result
from ..protocol.statuses import OK, PARTIAL, Status
from ..protocol.window import held_after
from .calibration import calibrate
from .faults import DeviceFault, Refusal
from .metrics import Metrics
from .sessions import QueuedStep, Request, Session, Sessions
from .validation import read_sampling, read_taps

log = logging.getLogger("dspark.server")

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class _Member(Struct):
    session: Session
    name: str
    step: QueuedStep
    index: int  # of its entry
    result: Result
    sampling: DraftSampling | None


class _Batch(Struct):
    """The entries of a wave that ask for drafts at one depth."""

    slots: list[int] = []
    anchors: list[int] = []
    last_positions: list[int] = []
    members: list[_Member] = []
    n_out: int | None = 1  # the most that any member wants; None for all
    is_sampled: bool = False  # if any member is; the greedy ones get the same drafts either way


class _Wave(Struct):
    """Entries with distinct slots, which can therefore go to the device together."""

    members: dict[int, _Member] = {}  # by slot
    resets: list[int] = []
    tap_slots: list[int] = []
    tap_positions: list[int] = []
    taps: list[torch.Tensor] = []
    batches: dict[int, _Batch] = {}  # by depth


class Rounds:
    """`add` steps, then `flush`; their results are complete after that."""

    def __init__(self, drafter: Drafter, info: ServerInfo, sessions: Sessions, metrics: Metrics) -> None:
        self._drafter, self._info, self._sessions, self._metrics = drafter, info, sessions, metrics
        self._wave = _Wave()

    def add(self, session: Session, step: QueuedStep, now: float) -> None:
        for name in step.header.release or ():
            self._sessions.release(session, name)
        for entry, frame in zip(step.header.entries or (), step.frames, strict=True):
            try:
                result = self._admit(session, step, entry, frame, now)
            except Refusal as refusal:
                log.debug("session %d: request %r: %s", session.number, entry.request, refusal.detail)
                result = Result(refusal.status, refusal.detail)
            step.results.append(result)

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
            for member in wave.members.values():
                self._sessions.release(member.session, member.name)
                member.step.results[member.index] = Result(Status.FAILED, "the drafter refused the step")
            return
        except Exception as error:
            raise DeviceFault(f"the drafter failed: {type(error).__name__}: {error}") from error
        previous = None
        for member in wave.members.values():
            if member.step is not previous:
                previous = member.step
                previous.drafter_seconds += seconds

    def _admit(self, session: Session, step: QueuedStep, entry: Entry, frame: Any, now: float) -> Result:
        sampling = None if entry.seed is None else read_sampling(entry)
        bits = read_taps(entry, frame, self._info)
        request = self._find(session, entry, now)
        wave, slot = self._wave, request.slot
        before = range(0) if entry.open else request.held
        held = request.held = held_after(before, entry.position, entry.rows, self._info.window)
        request.used_at = now
        result = Result(OK, None, (held.start, held.stop))
        member = wave.members[slot] = _Member(
            session, entry.request, step, len(step.results), result, sampling
        )
        # The drafter sees only rows, so it cannot know of an entry that rewinds or jumps without any.
        if not before.start < entry.position <= before.stop:
            wave.resets.append(slot)
        if rows := len(bits):
            wave.taps.append(torch.frombuffer(bits, dtype=_DTYPES[entry.dtype]).view(rows, -1))
            wave.tap_slots += [slot] * rows
            wave.tap_positions += range(held.stop - rows, held.stop)
        if entry.anchor is not None:
            self._ask(member, request, entry.anchor)
        return result

    def _ask(self, member: _Member, request: Request, anchor: int) -> None:
        info, held, n_out = self._info, request.held, member.step.header.n_out
        depth = member.step.header.depth or info.block_size
        if depth not in info.depths or (n_out and n_out > depth - info.first_draft_row):
            detail = f"the captured depths are {list(info.depths)}, and n_out cannot exceed a block's drafts"
            member.result.status, member.result.detail = Status.UNSUPPORTED_DEPTH, detail
            return
        if held.start and (len(held) < info.window or info.window_is_limit):
            member.result.status = PARTIAL
        batch = self._wave.batches.get(depth)
        if batch is None:
            batch = self._wave.batches[depth] = _Batch()
        batch.slots.append(request.slot)
        batch.anchors.append(anchor)
        batch.last_positions.append(held.stop - 1)
        batch.members.append(member)
        batch.is_sampled |= member.sampling is not None
        batch.n_out = n_out and batch.n_out and max(n_out, batch.n_out)

    def _find(self, session: Session, entry: Entry, now: float) -> Request:
        """The entry's request, with a slot that the current wave does not touch."""
        request = session.requests.get(entry.request)
        if request is not None and request.slot in self._wave.members:
            self.flush()
            request = session.requests.get(entry.request)
        if request is None:
            if not entry.open:
                raise Refusal(Status.UNKNOWN_REQUEST, "the request was never opened, was released or expired")
            request = self._sessions.open_request(session, entry.request, now)
            if request.slot in self._wave.members:  # its last owner's step is still to run
                self.flush()
                return self._find(session, entry, now)
        return request

    def _run(self, wave: _Wave) -> float:
        """Returns the drafter's time. The rows ride with the first batch."""
        drafter, taps, total = self._drafter, wave.taps, 0.0
        if len(taps) > 1 and len({rows.dtype for rows in taps}) > 1:
            taps = [rows.float() for rows in taps]  # bfloat16 and float16 cannot hold each other
        if wave.resets or not wave.batches:
            started = perf_counter()
            if wave.resets:
                drafter.reset_slots(wave.resets)
            if taps and not wave.batches:
                drafter.insert(wave.tap_slots, wave.tap_positions, taps)
            total = perf_counter() - started
        for depth, batch in wave.batches.items():
            slots, anchors, last, n_out = batch.slots, batch.anchors, batch.last_positions, batch.n_out
            sampling = [member.sampling for member in batch.members] if batch.is_sampled else None
            started = perf_counter()
            if taps:
                output = drafter.step(
                    slots,
                    anchors,
                    last,
                    tap_slots=wave.tap_slots,
                    tap_positions=wave.tap_positions,
                    taps=taps,
                    depth=depth,
                    n_out=n_out,
                    sampling=sampling,
                )
                taps = []
            else:
                output = drafter.draft(slots, anchors, last, depth=depth, n_out=n_out, sampling=sampling)
            output = output.cpu()
            seconds = perf_counter() - started
            self._metrics.batch_size.add(len(slots))
            self._metrics.replay_seconds.add(seconds)
            total += seconds
            _fill_results(batch.members, output, self._info)
            if sampling:
                _fill_candidates(batch.members, output)
        return total


def _fill_results(members: list[_Member], output: DraftOutput, info: ServerInfo) -> None:
    ids, confidences, margins = output.ids.tolist(), output.confidences.tolist(), output.margins.tolist()
    for row, member in enumerate(members):
        result, count = member.result, member.step.header.n_out
        chances, gaps = confidences[row][:count], margins[row][:count]
        # The same test as `DraftOutput.finite`, whose tensor ops would cost more than all the rest here.
        if not isfinite(sum(chances) + sum(gaps)):
            result.status, result.detail = Status.NON_FINITE, "the drafter's output was NaN or infinite"
            continue
        if info.calibration and info.calibration_biases:
            calibrate(chances, info.calibration, info.calibration_biases)
        result.ids, result.confidences = ids[row][:count], chances
        if member.step.header.margins is not False:
            result.margins = gaps


def _fill_candidates(members: list[_Member], output: DraftOutput) -> None:
    """Candidates come best first, so those with no chance are at the end."""
    assert output.candidate_ids is not None
    assert output.candidate_probabilities is not None
    rows = zip(members, output.candidate_ids.tolist(), output.candidate_probabilities.tolist(), strict=True)
    for member, all_ids, all_chances in rows:
        if member.sampling and (drafts := member.result.ids):
            kept = [[chance for chance in chances if chance] for chances in all_chances[: len(drafts)]]
            member.result.candidate_probabilities = kept
            member.result.candidate_ids = [ids[: len(each)] for ids, each in zip(all_ids, kept, strict=False)]

"""Runs tasks on the drafter, and fills in their results."""

import logging
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import isfinite
from time import monotonic
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from ..drafter import Drafter, DraftOutput
from ..protocol.info import ServerInfo
from ..protocol.messages import KEY_BYTES, Entry
from ..protocol.statuses import PARTIAL, Status
from .cache.prefixes import PrefixCache
from .calibration import calibrate
from .costs import BatchCosts
from .faults import DeviceFault, Refusal
from .metrics import Metrics
from .sessions import QueuedStep, Sessions
from .tasks import Task

log = logging.getLogger("dspark.server")

_REFUSED = "the drafter refused the step"
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class _Rows(Struct):
    """What some tasks write to their slots."""

    tasks: Sequence[Task]
    resets: list[int] = []
    slots: list[int] = []
    positions: list[int] = []
    taps: list[torch.Tensor] = []


class Rounds:
    """Tasks that run together have distinct slots. Rows that are put off go in before their slot's next."""

    def __init__(
        self, drafter: Drafter, info: ServerInfo, sessions: Sessions, cache: PrefixCache, metrics: Metrics
    ) -> None:
        self.costs, self.cache = BatchCosts(), cache
        self.put_off: deque[_Rows] = deque()
        self._put_off_slots: set[int] = set()
        self._unbooked: list[tuple[int, float, float]] = []  # batches: requests, seconds, and their end
        self._drafter, self._info, self._sessions, self._metrics = drafter, info, sessions, metrics

    def run(self, tasks: Sequence[Task], *, drafts: bool = True) -> None:
        """Inserts their rows and drafts for them. Without `drafts` they are left with only that to do."""
        seconds = self._run(_gather(tasks), drafts)
        for step in {task.step for task in tasks}:
            step.drafter_seconds += seconds
        if not drafts:
            for task in tasks:
                task.resets, task.rows = False, 0

    def book_batches(self) -> None:
        """Learns from the latest ones. It is apart from `run` so that the replies need not wait for it."""
        for requests, seconds, ended in self._unbooked:
            self.costs.add(requests, seconds, ended)
            self._metrics.batch_size.add(requests)
            self._metrics.replay_seconds.add(seconds)
        self._unbooked.clear()

    def postpone(self, tasks: Sequence[Task]) -> None:
        """Keeps their rows for an idle moment, so that the replies need not wait for the device."""
        rows = _gather(tasks)
        if rows.taps:
            rows.taps = [torch.cat(rows.taps)]  # a copy, since a reply hands shared memory back to its client
        self.put_off.append(rows)
        self._put_off_slots.update(task.request.slot for task in tasks)

    def catch_up(self, slots: Iterable[int] | None = None) -> None:
        """Inserts the rows put off for any of `slots`, or else the oldest lot of them."""
        while self.put_off and (slots is None or not self._put_off_slots.isdisjoint(slots)):
            rows = self.put_off.popleft()
            self._put_off_slots.difference_update(task.request.slot for task in rows.tasks)
            self._run(rows, drafts=False)
            if slots is None:
                return

    def free_pages(self, busy: Container[int]) -> None:
        """Empties the slots whose requests have gone, once nothing is left to run in them."""
        if vacated := self._sessions.slots.vacated:
            slots = [slot for slot in vacated if slot not in busy and slot not in self._put_off_slots]
            vacated.difference_update(slots)
            with _device_faults():
                self._reset(slots)

    def tidy(self, busy: Container[int]) -> None:
        """The work that no reply waits for."""
        self.free_pages(busy)
        if self.cache.is_used:
            with _device_faults():
                self.cache.keep_due()

    def restore(self, step: QueuedStep, entry: Entry, slot: int) -> range:
        """Like the next two, for a slot with no task. They raise a Refusal if the drafter refuses."""
        assert entry.keys
        while self.put_off:  # they may be the very rows that it wants
            self.catch_up()
        with _working_for(step):
            return self.cache.restore(slot, entry.position, entry.keys[:KEY_BYTES])

    def insert_long(self, step: QueuedStep, entry: Entry, slot: int, bits: np.ndarray, resets: bool) -> None:
        """Rows that would push each other out of the slot before the cache had them."""
        assert entry.keys
        self.catch_up([slot])
        with _working_for(step):
            if resets:
                self._reset([slot])
            self.cache.insert(slot, entry.position, _as_tensor(bits, entry.dtype), entry.keys)

    def store(self, step: QueuedStep, entry: Entry, bits: np.ndarray) -> None:
        assert entry.keys
        with _working_for(step):
            self.cache.store(entry.position, _as_tensor(bits, entry.dtype), entry.keys)

    def _reset(self, slots: list[int]) -> None:
        for slot in slots if self.cache.is_used else ():
            self.cache.close(slot)
        self._drafter.reset_slots(slots)

    def _run(self, rows: _Rows, drafts: bool) -> float:
        """Returns the drafter's time. The rows ride with the first batch."""
        batches: dict[int, list[Task]] = {}  # by depth
        step = None
        for task in rows.tasks if drafts else ():
            if task.anchor is not None:
                if task.step is not step:
                    step = task.step
                    batch = batches.setdefault(step.header.depth or self._info.block_size, [])
                batch.append(task)
        cache = self.cache
        writers = [task for task in rows.tasks if task.rows] if cache.is_used else ()
        try:
            seconds = 0.0
            if rows.resets or writers or not batches:
                started = monotonic()
                if rows.resets:
                    self._reset(rows.resets)
                for task in writers:
                    cache.before_write(task.request.slot, task.stop - task.rows, task.stop, task.keys)
                if rows.taps and not batches:
                    self._drafter.insert(rows.slots, rows.positions, rows.taps)
                    if self._info.device.startswith("cuda"):  # or the next draft would be charged for it
                        torch.cuda.synchronize(self._info.device)
                seconds = monotonic() - started
            for depth, batch in batches.items():
                seconds += self._draft(batch, depth, rows)
                rows.taps = []
            for task in writers:
                if task.keys:
                    cache.after_write(task.request.slot, task.stop - task.rows, task.keys)
        except ValueError:
            log.exception("the drafter refused a step")
            self._fail(rows.tasks)
            return 0.0
        except Exception as error:
            raise _as_fault(error) from error
        return seconds

    def _draft(self, tasks: list[Task], depth: int, rows: _Rows) -> float:
        slots = [task.request.slot for task in tasks]
        anchors: list[Any] = [task.anchor for task in tasks]
        last = [task.stop - 1 for task in tasks]
        counts: set[Any] = {task.step.header.n_out for task in tasks}
        n_out = None if None in counts else max(counts)
        # Greedy requests get the same drafts from a sampled graph.
        sampling = each if any(each := [task.sampling for task in tasks]) else None
        started = monotonic()
        if rows.taps:
            output = self._drafter.step(
                slots,
                anchors,
                last,
                tap_slots=rows.slots,
                tap_positions=rows.positions,
                taps=rows.taps,
                depth=depth,
                n_out=n_out,
                sampling=sampling,
            )
        else:
            output = self._drafter.draft(slots, anchors, last, depth=depth, n_out=n_out, sampling=sampling)
        output = output.cpu()
        ended = monotonic()
        self._unbooked.append((len(tasks), ended - started, ended))
        if cut := self._drafter.cut_slots:
            for task in tasks:
                if task.request.slot in cut:
                    task.result.status = PARTIAL
        _fill_results(tasks, output, self._info)
        if sampling:
            _fill_candidates(tasks, output)
        return ended - started

    def _fail(self, tasks: Sequence[Task]) -> None:
        """The drafter refused what passed our checks. Its device is fine, but these windows are in doubt."""
        for task in tasks:
            self.cache.forget(task.request.slot)
            if task.session.requests.get(task.request.name) is task.request:
                self._sessions.release(task.session, task.request.name)
            for name in task.result.__struct_fields__:
                setattr(task.result, name, None)
            task.result.status, task.result.detail = Status.FAILED, _REFUSED
            task.anchor = None


def _as_fault(error: Exception) -> DeviceFault:
    return DeviceFault(f"the drafter failed: {type(error).__name__}: {error}")


@contextmanager
def _device_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _as_fault(error) from error


@contextmanager
def _working_for(step: QueuedStep) -> Iterator[None]:
    started = monotonic()
    try:
        yield
    except ValueError:
        log.exception("the drafter refused a step")
        raise Refusal(Status.FAILED, _REFUSED) from None
    except Exception as error:
        raise _as_fault(error) from error
    step.drafter_seconds += monotonic() - started


def _gather(tasks: Sequence[Task]) -> _Rows:
    """Neighbours in shared memory become one tensor."""
    rows = _Rows(tasks)
    slots, positions = rows.slots, rows.positions
    runs: list[list[Any]] = []
    run: list[Any] = [None, 0, 0, ""]
    for task in tasks:
        if task.resets:
            rows.resets.append(task.request.slot)
        if count := task.rows:
            slots += [task.request.slot] * count
            positions += range(task.stop - count, task.stop)
            if task.bits is run[0] and task.first_row == run[2]:
                run[2] += count
            else:
                runs.append(run := [task.bits, task.first_row, task.first_row + count, task.dtype])
    rows.taps = [_as_tensor(bits[start:stop], dtype) for bits, start, stop, dtype in runs]
    if len(runs) > 1 and len({run[3] for run in runs}) > 1:
        rows.taps = [taps.float() for taps in rows.taps]  # bfloat16 and float16 cannot hold each other
    return rows


def _as_tensor(bits: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(bits).view(_DTYPES[dtype])


def _fill_results(tasks: list[Task], output: DraftOutput, info: ServerInfo) -> None:
    columns = output.ids.tolist(), output.confidences.tolist(), output.margins.tolist()
    for task, ids, chances, gaps in zip(tasks, *columns, strict=True):
        result, header = task.result, task.step.header
        if count := header.n_out:
            ids, chances, gaps = ids[:count], chances[:count], gaps[:count]
        # The same test as `DraftOutput.finite`, whose tensor ops would cost more than all the rest here.
        if not isfinite(sum(chances) + sum(gaps)):
            result.status, result.detail = Status.NON_FINITE, "the drafter's output was NaN or infinite"
            continue
        if info.calibration and info.calibration_biases:
            calibrate(chances, info.calibration, info.calibration_biases)
        result.ids, result.confidences = ids, chances
        if header.margins is not False:
            result.margins = gaps


def _fill_candidates(tasks: list[Task], output: DraftOutput) -> None:
    """Candidates come best first, so those with no chance are at the end."""
    assert output.candidate_ids is not None
    assert output.candidate_probabilities is not None
    rows = zip(tasks, output.candidate_ids.tolist(), output.candidate_probabilities.tolist(), strict=True)
    for task, all_ids, all_chances in rows:
        if task.sampling and (drafts := task.result.ids):
            kept = [[chance for chance in chances if chance] for chances in all_chances[: len(drafts)]]
            task.result.candidate_probabilities = kept
            task.result.candidate_ids = [ids[: len(each)] for ids, each in zip(all_ids, kept, strict=False)]

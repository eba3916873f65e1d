"""Follows runs and requests through a log's lines, and hands on their rounds as arrays, a batch at a time."""

import heapq
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...engines.log.schema import DROPPED, MAX_DRAFTS, CostsLine, EndLine, RoundLine, RunLine
from .intervals import GROUPS
from .lines import Skipped, read_lines
from .replay import Gaps, Lengths, Replay, as_weights, of_longest

MAX_OPEN_REQUESTS = 8192  # beyond any engine's batch; past it, the longest silent request counts as ended
MAX_SOURCES = 64  # later ones are pooled
LOGGED = "logged"
RIVALS = ("drafter", "lookup", "both")
"""The ways of drafting that are followed: what the log has, and these where shadow mode scored lookup too."""
_MOST_RUNS = 100_000
_BATCH_ROUNDS = 8192
_MAX_STATUSES = 64
_WORST_REQUESTS = 5
_TELLING_ROUNDS = 10  # a request with fewer is among the worst only for want of others
_LEAST_CHANCE = 1e-7  # about the spacing of float32 below 1
_LOSSES = ("unavailable", "wrong_drafter")  # statuses after which a window may lack rows
_MOST_DRAFTERS = 1024  # of one run

_Hashes = tuple[str | None, str | None]  # a drafter's identity and fingerprint


@dataclass(slots=True, eq=False)
class Run:
    mode: str | None = None  # None until its first line. A live log replays correctly as a shadow one
    engine: str | None = None
    target: str | None = None
    latest: RunLine | None = None  # of its lines that describe a drafter
    described: dict[_Hashes, RunLine] = field(default_factory=dict)  # the latest for each drafter
    drafters: set[_Hashes] = field(default_factory=set)  # those of its rounds
    costs: CostsLine | None = None
    rounds: int = 0
    is_headless: bool = False  # some rounds came before its first line, or without it
    timed_rounds: int = 0
    waited: float = 0.0  # seconds, summed over those rounds
    shares: float = 0.0  # the same, with each call split among its requests


@dataclass(slots=True)
class _Request:
    group: int
    is_live: bool
    position: int
    replay: Replay
    rivals: dict[str, Replay]  # for lookup alone and for both
    rounds: float = 0  # these two are of live speculation, verifying every draft
    accepted: float = 0
    partial_cause: str = "prefix"  # should it have `partial` rounds within the window


_Outcome = tuple[int, int, int]  # the drafts that were made, offered and accepted
_Row = tuple[RoundLine, _Request, dict[str, tuple[Lengths, _Outcome]], RunLine | None, int]
_ABSENT = 0, (0, 0, 0)


class Way(NamedTuple):
    """A batch's rounds under one way of drafting."""

    weights: np.ndarray  # [rounds, verify length]: the chance that live speculation has this round
    drafts: np.ndarray
    offered: np.ndarray
    accepted: np.ndarray


@dataclass(frozen=True)
class Batch:
    """Rounds that reached the drafter. Arrays are [rounds] or [rounds, drafts]; the padding is arbitrary."""

    groups: np.ndarray
    is_live: np.ndarray
    ways: dict[str, Way]  # what was or would be verified. The other fields are the sidecar's own
    sources: np.ndarray  # as in `Log.sources`
    sharers: np.ndarray  # the requests in the round's call
    positions: np.ndarray
    drafts: np.ndarray
    offered: np.ndarray
    accepted: np.ndarray
    latencies: np.ndarray  # NaN where unknown
    confidences: np.ndarray  # as served
    logits: np.ndarray  # the drafter's own, with the server's calibration undone
    margins: np.ndarray  # NaN where unknown

    @property
    def known(self) -> np.ndarray:
        """Drafts that were offered. Counting early rejections among the rest would bias survival down."""
        return np.arange(self.confidences.shape[1]) < self.offered[:, None]

    @property
    def survived(self) -> np.ndarray:
        return np.arange(self.confidences.shape[1]) < self.accepted[:, None]

    @property
    def reached(self) -> np.ndarray:
        """Offered, and with every earlier draft accepted."""
        return self.known & (np.arange(self.confidences.shape[1]) <= self.accepted[:, None])


@dataclass
class Log:
    """Read `batches()` to the end; the other fields are then complete."""

    paths: Sequence[Path]
    drafter: str | None = None  # a prefix of an identity or a fingerprint; other drafters are left out
    skipped: Skipped = field(default_factory=Skipped)
    runs: dict[str, Run] = field(default_factory=dict)
    statuses: Counter[str] = field(default_factory=Counter)
    requests: int = 0
    unfinished_requests: int = 0
    sampled_rounds: int = 0
    absent_rounds: int = 0  # positions of a shadow log that have no line
    lookup_rounds: int = 0  # that verified a copy
    partial_causes: Counter[str] = field(default_factory=Counter)
    sources: dict[str, int] = field(default_factory=dict)  # their numbers
    overshoots: dict[str, np.ndarray] = field(
        default_factory=lambda: {way: np.zeros((2, MAX_DRAFTS + 1, GROUPS)) for way in (LOGGED, *RIVALS)}
    )
    """[is live, verify length, group]: rounds that ended their request on a draft."""
    _block: int = 0  # the most drafts of any round so far
    _gaps: dict[str, Gaps] = field(default_factory=lambda: defaultdict(Gaps))  # by way
    _open: OrderedDict[tuple[str, str], _Request] = field(default_factory=OrderedDict)
    _worst: list[tuple[bool, float, int, str]] = field(default_factory=list)  # a heap, the best first

    def batches(self) -> Iterator[Batch]:
        rows: list[_Row] = []
        for line in read_lines(self.paths, self.skipped):
            run = self.runs.get(line.run) or self._add_run(line.run)
            if isinstance(line, RoundLine):
                if row := self._take_round(line, run):
                    rows.append(row)
                    if len(rows) == _BATCH_ROUNDS:
                        yield _pack(rows, self._block)
                        rows = []
            elif isinstance(line, EndLine):
                self._end(line)
            elif isinstance(line, RunLine):
                _describe(run, line)
            else:
                run.costs = line
        if rows:
            yield _pack(rows, self._block)
        while self._open:
            self._abandon_oldest()
        self.runs = {name: run for name, run in self.runs.items() if run.rounds}
        if not self.runs:
            whose = f" of a drafter whose identity starts with {self.drafter!r}" if self.drafter else ""
            kinds = self.skipped.kinds
            kind = next((each for each in ("damaged_lines", "lines_of_unknown_type") if each in kinds), None)
            cause = f", only {kind.replace('_', ' ')} ({kinds[kind]['first']})" if kind and not whose else ""
            raise ValueError(f"there are no rounds{whose} in {', '.join(map(str, self.paths))}{cause}")

    def distinct(self, name: str) -> list[str]:
        """The values that the runs give for one of their fields."""
        if name in ("drafter", "fingerprint"):
            return sorted({value for hashes in self.drafters() if (value := hashes[name == "fingerprint"])})
        return sorted({value for run in self.runs.values() if (value := getattr(run, name))})

    def drafters(self) -> set[_Hashes]:
        return {hashes for run in self.runs.values() for hashes in run.drafters or run.described}

    def check_logits(self) -> None:
        """`Batch.logits` are right only if the log says what each run's server did to the confidences."""
        for name, run in self.runs.items():
            if run.is_headless:
                raise ValueError(
                    f"run {name[:40]!r} lacks its first line, which names its drafter and calibration; "
                    "give rotated logs oldest first, or keep to the known runs with --drafter"
                )
            if any(line.calibration and line.calibration_biases is None for line in run.described.values()):
                raise ValueError(f"run {name[:40]!r} gives its server's temperatures, but not its biases")

    def worst_requests(self) -> list[dict[str, Any]]:
        return [
            {"request": name, "rounds": rounds, "accepted_length": -length}
            for _, length, rounds, name in sorted(self._worst, reverse=True)
        ]

    def _add_run(self, name: str) -> Run:
        if len(self.runs) == _MOST_RUNS:
            raise ValueError(
                f"the logs hold more than the limit of {_MOST_RUNS:,} runs; report fewer at once"
            )
        return self.runs.setdefault(name, Run())

    def _take_round(self, line: RoundLine, run: Run) -> _Row | None:
        maker = run.described.get((line.drafter, line.fingerprint)) if line.drafter else run.latest
        hashes = (maker.drafter, maker.fingerprint) if maker else (line.drafter, line.fingerprint)
        applied = maker if maker and maker.calibration else None
        if self.drafter and not any(each and each.startswith(self.drafter) for each in hashes):
            self.skipped.add("rounds_of_other_drafters", f"run {line.run}")
            return None
        key, position, status = (line.run, line.request), line.position, line.status
        request = self._open.get(key)
        if request is None or position < request.position:  # its name is in use again
            request = self._begin(key, run, line)
        elif position == request.position:
            self.skipped.add("repeated_rounds", f"request {line.request}, position {position}")
            return None
        else:
            self._open.move_to_end(key)
            if run.mode == "shadow":
                self.absent_rounds += position - request.position - 1
            request.position = position
        run.rounds += 1
        if hashes[0] and len(run.drafters) < _MOST_DRAFTERS:
            run.drafters.add(hashes)
        if run.mode is None or (line.drafter and not maker):
            run.is_headless = True
        self.statuses[
            status if len(self.statuses) < _MAX_STATUSES or status in self.statuses else "other"
        ] += 1
        if line.temperature:
            self.sampled_rounds += 1
        if status == "partial":
            self.partial_causes[_partial_cause(line, request, run, maker)] += 1
        elif status in _LOSSES:
            request.partial_cause = "outage"
        elif status == "ok":
            request.partial_cause = "outage" if maker and maker.window else "window"
        if status == DROPPED and not request.is_live:
            return None
        if line.latency is not None:
            run.timed_rounds += 1
            run.waited += line.latency
            run.shares += line.latency / (line.batch or 1)
        return line, request, self._follow(line, request), applied, self._source_number(line.source or "")

    def _follow(self, line: RoundLine, request: _Request) -> dict[str, tuple[Lengths, _Outcome]]:
        position, copied = line.position, line.lookup_offered or 0
        own = len(line.confidences), line.offered, line.accepted
        copy = copied and max(copied, own[0]), copied, line.lookup_accepted or 0
        outcome = copy if line.verified == "lookup" else own
        self.lookup_rounds += line.verified == "lookup"
        block = self._block = max(self._block, own[0], copied)
        if request.is_live:  # every round happened, so there is only its end to find
            request.replay = Replay(position, self._gaps["live"])
        elif line.confidences and not line.offered:  # nothing followed its anchor
            return {}
        lengths = request.replay.visit(position, outcome[2], block)
        if weight := of_longest(lengths):
            request.rounds += weight
            request.accepted += weight * outcome[2]
        ways = {LOGGED: (lengths, outcome)}
        if request.rivals:
            ways["drafter"] = ways[LOGGED]
            for way, each in (("lookup", copy), ("both", copy if line.preferred == "lookup" else own)):
                ways[way] = request.rivals[way].visit(position, each[2], block), each
        return ways

    def _source_number(self, name: str) -> int:
        if name not in self.sources and len(self.sources) >= MAX_SOURCES:
            name = "other"
        return self.sources.setdefault(name, len(self.sources))

    def _begin(self, key: tuple[str, str], run: Run, line: RoundLine) -> _Request:
        if key in self._open:
            self._open.move_to_end(key, last=False)
        if key in self._open or len(self._open) == MAX_OPEN_REQUESTS:
            self._abandon_oldest()
        position, is_live = line.position, run.mode == "live"
        scores_lookup = run.mode == "shadow" and line.lookup_offered is not None
        rivals = {way: Replay(position, self._gaps[way]) for way in RIVALS[1:] if scores_lookup}
        request = _Request(
            self.requests % GROUPS, is_live, position, Replay(position, self._gaps[LOGGED]), rivals
        )
        self._open[key] = request
        self.requests += 1
        return request

    def _end(self, line: EndLine) -> None:
        if request := self._open.pop((line.run, line.request), None):
            replays = {LOGGED: request.replay}
            if request.rivals:
                replays |= {"drafter": request.replay, **request.rivals}
            for way, replay in replays.items():
                [weights] = as_weights([replay.overshoot(line.position)], MAX_DRAFTS + 1)
                self.overshoots[way][int(request.is_live), :, request.group] += weights
            self._rank(line.request, request)

    def _abandon_oldest(self) -> None:
        (_, name), request = self._open.popitem(last=False)
        self.unfinished_requests += 1
        self._rank(name, request)

    def _rank(self, name: str, request: _Request) -> None:
        if rounds := round(request.rounds):
            entry = (rounds >= _TELLING_ROUNDS, -1 - request.accepted / request.rounds, rounds, name)
            push = heapq.heappush if len(self._worst) < _WORST_REQUESTS else heapq.heappushpop
            push(self._worst, entry)


def _partial_cause(line: RoundLine, request: _Request, run: Run, maker: RunLine | None) -> str:
    """Whether the context outgrew the sidecar's window, an outage cost rows, or the engine never had them."""
    if maker and maker.window_is_limit and line.position > (maker.window or 0):
        return "window"
    if request.partial_cause == "prefix" and run.engine == "transformers":  # it has no prefix cache
        return "outage" if maker and maker.window else "window"
    return request.partial_cause


def _describe(run: Run, line: RunLine) -> None:
    for name in ("mode", "engine", "target"):
        setattr(run, name, getattr(line, name) or getattr(run, name))
    if line.drafter or line.calibration:
        run.latest = line
        if len(run.described) < _MOST_DRAFTERS:
            run.described[line.drafter, line.fingerprint] = line


def _pack(rows: list[_Row], block: int) -> Batch:
    lines, requests, followed, applied, sources = zip(*rows, strict=True)
    ways = {}
    for way in {LOGGED}.union(*followed):
        lengths, outcomes = zip(*(each.get(way, _ABSENT) for each in followed), strict=True)
        ways[way] = Way(as_weights(lengths, block + 1), *np.array(outcomes).T)
    drafts = np.array([len(line.confidences) for line in lines])
    width = int(drafts.max())
    confidences = _pad([line.confidences for line in lines], width, 0.5)
    chances = confidences.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    logits = np.log(chances / (1 - chances))
    if any(applied):
        logits -= _pad([((line and line.calibration_biases) or ())[:width] for line in applied], width, 0.0)
        logits *= _pad([line.calibration[:width] if line else () for line in applied], width, 1.0)
    return Batch(
        groups=np.array([request.group for request in requests]),
        is_live=np.array([request.is_live for request in requests]),
        ways=ways,
        sources=np.array(sources),
        sharers=np.array([line.batch or 1 for line in lines]),
        positions=np.array([line.position for line in lines]),
        drafts=drafts,
        offered=np.array([line.offered for line in lines]),
        accepted=np.array([line.accepted for line in lines]),
        latencies=np.array([line.latency for line in lines], float),
        confidences=confidences,
        logits=logits,
        margins=_pad([line.margins for line in lines], width, np.nan),
    )


def _pad(rows: list[tuple[float, ...]], width: int, padding: float) -> np.ndarray:
    padded = np.full((len(rows), width), padding)
    is_given = np.arange(width) < np.fromiter(map(len, rows), int)[:, None]
    padded[is_given] = np.fromiter(chain.from_iterable(rows), float)
    return padded

"""What `dspark generate` does with a sidecar: shadow or live, which log, and how many drafts to verify."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .generation import describe_missed_rounds, summarise

if TYPE_CHECKING:
    from ..client import Client
    from ..engines import AcceptanceLog, CostTable, Shadow, Trace, VerifyPolicy
    from ..engines.transformers import Completion, Engine, Sampling

LIVE_SECONDS, _SHADOW_SECONDS = 1.0, 10.0  # a study would rather wait than go without drafts
_FIRST_ANSWER_SECONDS = 5.0
_AUTO = "auto"


class Speculation:
    """Checks the options before anything slow is loaded."""

    def __init__(
        self,
        endpoint: str | None,
        shadow: Path | None,
        log: Path | None,
        token_ids: bool,
        length: str | None,
        threshold: float | None,
        costs: Path | None,
        lookup: bool,
        record: Path | None,
        record_mib: int,
    ) -> None:
        from ..engines import CostTable

        given = {
            "--shadow": shadow,
            "--log": log,
            "--verify-length": length,
            "--verify-threshold": threshold,
            "--costs": costs,
            "--record": record,
        }
        _check_combination([flag for flag, value in given.items() if value is not None], endpoint)
        if lookup and shadow:
            raise ValueError("give --shadow or --lookup, not both: shadow mode scores lookup unasked")
        self._lookup = lookup
        if token_ids and not (shadow or log):
            raise ValueError("--log-token-ids needs --shadow or --log")
        self._endpoint, self._is_shadow, self._token_ids = endpoint, shadow is not None, token_ids
        self._log_path, self._costs_path = shadow or log, costs
        self._record, self._record_mib = record, record_mib
        files = {"the log": self._log_path, "the cost table": costs, "the trace": record}
        for (name, path), (other_name, other) in combinations(files.items(), 2):
            if path and other and path.resolve() == other.resolve():
                raise ValueError(f"{name} and {other_name} are the same file, {other}")
        self._is_scheduled = length is not None and length.strip().lower() == _AUTO
        self._policy = None if self._is_scheduled else _simple_policy(length, threshold)
        self._costs: CostTable | None = CostTable.load(costs) if costs and costs.exists() else None
        self._log: AcceptanceLog | None = None
        self._shadow: Shadow | None = None
        self._trace: Trace | None = None

    @contextmanager
    def connect(self, timeout: float | None) -> Iterator[dict[str, Any]]:
        """Yields the engine's options. Leaving drains the shadow and the log."""
        from ..client import Client
        from ..engines import AcceptanceLog, Shadow, Trace

        if self._endpoint is None:
            yield {"lookup": self._lookup}
            return
        default = _SHADOW_SECONDS if self._is_shadow else LIVE_SECONDS
        with ExitStack() as stack:
            client = stack.enter_context(Client(self._endpoint, default if timeout is None else timeout))
            self._client = client
            if self._log_path:
                log = AcceptanceLog(self._log_path, token_ids=self._token_ids, wait=True)
                self._log = stack.enter_context(log)
            if self._is_shadow or self._record:
                flag = "--shadow" if self._is_shadow else "--record"
                _require_sidecar(client, _FIRST_ANSWER_SECONDS if timeout is None else timeout, flag)
            if self._record:
                self._trace = stack.enter_context(Trace(self._record, max_mib=self._record_mib, wait=True))
            if self._log and self._is_shadow:
                self._shadow = stack.enter_context(Shadow(client, self._log, wait=True))
                yield {"shadow": self._shadow, "trace": self._trace}
            else:
                drafting = {"client": client, "policy": self._policy, "lookup": self._lookup}
                yield drafting | {"log": self._log, "trace": self._trace}

    def prepare(self, engine: "Engine", sampling: "Sampling") -> None:
        from ..engines import Scheduler

        if not self._costs and (self._is_scheduled or self._costs_path):
            # A scheduler needs the call's time too, which only a live engine measures.
            self._costs = _measure(type(engine)(engine.model, client=self._client), sampling=sampling)
            if self._costs and self._costs_path:
                self._costs.save(self._costs_path)
        if self._costs:
            engine.record_costs(self._costs)
        if self._is_scheduled and self._costs:
            engine.policy = Scheduler(self._costs)

    def log_costs(self, engine: "Engine", sampling: "Sampling", completions: Sequence["Completion"]) -> None:
        """Afterwards, when the run's typical context is known."""
        contexts = [each.prompt_tokens + at for each in completions for at in range(len(each.token_ids))]
        if self._log and not self._costs:
            _measure(engine, sampling=sampling, context=statistics.median_low(contexts))

    def print_summary(self, completions: Sequence["Completion"]) -> None:
        summary = summarise(completions)
        if self._shadow:
            counts = self._shadow.counts
            missed = {status: count for status, count in counts.items() if status not in ("ok", "partial")}
            summary = {"rounds": counts.total(), "rounds_without_drafts": missed}
            _say(f"scored {counts.total()} positions; `dspark report {self._log_path}` reads them")
        elif self._lookup:
            copied = f"{summary['lookup_rounds']} of {summary['rounds']} rounds verified a copy"
            _say(f"accepted length {summary['accepted_length']:.2f}; {copied}")
        elif self._endpoint:
            _say(f"accepted length {summary['accepted_length']:.2f}")
        if self._endpoint and summary["rounds_without_drafts"]:
            _say(f"WARNING: {describe_missed_rounds(summary)}")
        if self._trace:
            if self._trace.error:
                raise OSError(self._trace.error)
            _say(f"recorded {self._trace.requests} requests; `dspark replay {self._record}` scores drafters")
        if self._log and self._log.lost:
            raise OSError(f"{self._log.lost} lines could not be written to {self._log_path}")


def _require_sidecar(client: "Client", seconds: float, flag: str) -> None:
    """Answers can do without a sidecar, but a shadow log or a trace would hold nothing."""
    from ..engines.connection import HANDSHAKE_SECONDS

    try:
        client.wait_ready(max(seconds, HANDSHAKE_SECONDS))
    except TimeoutError as error:
        raise TimeoutError(f"{flag} needs its sidecar (--timeout waits longer for it): {error}") from None


def _check_combination(flags: list[str], endpoint: str | None) -> None:
    if flags and endpoint is None:
        raise ValueError(f"{flags[0]} needs a sidecar: give its endpoint with --drafter")
    for first, second, reason in (
        ("--shadow", "--log", "a run is either shadowed or live"),
        ("--shadow", "--verify-length", "shadow mode verifies no drafts"),
        ("--shadow", "--verify-threshold", "shadow mode verifies no drafts"),
        ("--verify-length", "--verify-threshold", "each sets how many drafts are verified"),
    ):
        if first in flags and second in flags:
            raise ValueError(f"give {first} or {second}, not both: {reason}")


def _simple_policy(length: str | None, threshold: float | None) -> "VerifyPolicy | None":
    from ..engines import FixedLength, Threshold

    if threshold is not None:
        return Threshold(threshold)
    if length is None or length.strip().lower() == "all":
        return None
    if not length.strip().isdecimal():
        raise ValueError(f"--verify-length takes a number from 0, `{_AUTO}` or `all`, not {length!r}")
    return FixedLength(int(length))


def _measure(engine: "Engine", **options: Any) -> "CostTable | None":
    """An absent sidecar costs no answer."""
    try:
        return engine.measure_costs(**options)
    except ValueError as error:
        _say(f"WARNING: no cost table: {error}")
        return None


def _say(text: str) -> None:
    print(text, file=sys.stderr)

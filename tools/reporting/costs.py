"""What rounds cost, and the speed-up that follows."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from ...engines.costs import CostTable
from .acceptance import Jumps
from .intervals import ratio
from .rounds import Run

_AS_GOOD = 0.99  # of the best speed-up; among such lengths the shortest takes the least from other requests


@dataclass(frozen=True)
class Costs:
    """In seconds. Entry k of `verify` is a target round with k drafts; a lone entry stands for every k.

    If `is_batched`, it is a pass of k + 1 rows in all, which a step's requests share.
    """

    verify: list[float] | None = None
    plain: float | None = None
    draft: float | None = None
    is_batched: bool = False


def parse_costs(
    table_file: Path | None, verify_ms: str | None, plain_ms: float | None, draft_ms: float | None
) -> Costs:
    """The options win over the table."""
    verify = plain = draft = None
    is_batched = False
    if table_file:
        table = CostTable.load(table_file)
        verify, plain, draft = list(table.verify_seconds), table.plain_seconds, table.draft_seconds
        is_batched = table.batched and verify_ms is None
    if verify_ms is not None:
        try:
            verify = [float(part) / 1000 for part in re.split(r"[,\s]+", verify_ms.strip(", []()"))]
        except ValueError:
            verify = []
        if not verify or not all(0 < seconds < inf for seconds in verify):
            raise ValueError(
                "--verify-ms takes positive milliseconds for 0, 1, 2... drafts with commas between them, "
                f"such as 20,21.5,23, not {verify_ms!r}"
            )
    if plain_ms is not None and not 0 < plain_ms < inf:
        raise ValueError(f"--plain-ms takes a positive number of milliseconds, not {plain_ms}")
    if draft_ms is not None and not 0 <= draft_ms < inf:
        raise ValueError(f"--draft-ms takes a number of milliseconds, 0 or more, not {draft_ms}")
    return Costs(
        verify,
        plain_ms / 1000 if plain_ms else plain,
        draft if draft_ms is None else draft_ms / 1000,
        is_batched,
    )


def settle_costs(given: Costs, runs: Collection[Run], longest: int) -> dict[str, Any] | None:
    """What was given wins over what was measured. Several runs' measurements are weighted by their rounds."""
    measured = [(run.costs, run.rounds) for run in runs if run.costs]
    if given.verify:
        verify = given.verify * (longest + 1) if len(given.verify) == 1 else given.verify
        plain = verify[0]
    elif measured:
        verify = [
            _mean(
                (costs.verify_seconds[k], rounds)
                for costs, rounds in measured
                if k < len(costs.verify_seconds)
            )
            for k in range(max(len(costs.verify_seconds) for costs, _ in measured))
        ]
        plain = _mean((costs.plain_seconds or costs.verify_seconds[0], rounds) for costs, rounds in measured)
    elif given.plain:
        raise ValueError("these logs have no verify costs, so --plain-ms needs --verify-ms beside it")
    else:
        return None
    draft = _draft_seconds(runs) if given.draft is None else given.draft
    return {
        "source": "given" if given.verify else "measured",
        "plain_seconds": given.plain or plain,
        "draft_seconds": draft,
        "verify_seconds": verify[: longest + 1],
    }


def project(
    jumps: Jumps, overshoots: np.ndarray, is_live: bool, longest: int, costs: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """A row for each verify length. Every round pays for the draft call, those without drafts too."""
    rows = []
    for length in range(longest + 1):
        cell = int(is_live), length
        rounds, undrafted = jumps.rounds[cell], jumps.undrafted[cell]
        gained = rounds + jumps.accepted[cell]
        tokens = gained - overshoots[cell]
        seconds = np.zeros_like(rounds)
        if costs and length < len(verify := costs["verify_seconds"]):
            seconds = rounds * (verify[length] + costs["draft_seconds"]) - undrafted * (
                verify[length] - verify[0]
            )
        rows.append(
            {
                "verify_length": length,
                "rounds": round(rounds.sum()),
                **ratio("accepted_length", gained, rounds, least=1.0),
                **ratio("tokens_per_round", tokens, rounds, least=1.0),
                "round_seconds": float(seconds.sum() / rounds.sum()) if seconds.any() else None,
                **ratio("speedup", tokens * (costs["plain_seconds"] if costs else 0), seconds),
            }
        )
    return rows


def best_row(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Of `project`'s rows that verify drafts and have a cost."""
    priced = [row for row in rows[1:] if row["speedup"] is not None]
    fastest = max((row["speedup"] for row in priced), default=0)
    return next((row for row in priced if row["speedup"] >= _AS_GOOD * fastest), None)


def _draft_seconds(runs: Collection[Run]) -> float:
    """What a round pays for its call, which is charged once for all that shared it.

    Where they also share the target's pass, the other costs are the whole step's, and so is this one.
    """
    calls = []
    logged = rounds = 0.0
    for run in runs:
        has_own_passes = not run.costs.batched if run.costs else run.engine == "transformers"
        seconds = run.shares if has_own_passes else run.waited
        logged, rounds = logged + seconds, rounds + run.timed_rounds
        if run.costs and run.costs.draft_seconds:  # that is a call for one request
            is_shared = run.shares < run.waited
            calls.append((seconds / run.timed_rounds if is_shared else run.costs.draft_seconds, run.rounds))
    return _mean(calls) if calls else logged / max(rounds, 1)


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    values, weights = zip(*weighted, strict=True)
    return float(np.average(values, weights=weights))

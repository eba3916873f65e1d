"""What rounds cost, and the speed-up that follows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from ...engines.costs import CostTable
from .acceptance import Jumps
from .intervals import ratio
from .rounds import Run


@dataclass(frozen=True)
class Costs:
    """In seconds. Entry k of `verify` is a target round with k drafts; a lone entry stands for every k."""

    verify: list[float] | None = None
    plain: float | None = None
    draft: float | None = None


def parse_costs(
    table_file: Path | None, verify_ms: str | None, plain_ms: float | None, draft_ms: float | None
) -> Costs:
    """The options win over the table."""
    verify = plain = draft = None
    if table_file:
        table = CostTable.load(table_file)
        verify, plain, draft = list(table.verify_seconds), table.plain_seconds, table.draft_seconds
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
        verify, plain_ms / 1000 if plain_ms else plain, draft if draft_ms is None else draft_ms / 1000
    )


def settle_costs(given: Costs, runs: Iterable[Run], latency: float, longest: int) -> dict[str, Any] | None:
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
    draft = given.draft
    if draft is None:
        calls = [(costs.draft_seconds, rounds) for costs, rounds in measured if costs.draft_seconds]
        draft = _mean(calls) if calls else latency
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
                "rounds": int(rounds.sum()),
                **ratio("accepted_length", gained, rounds, least=1.0),
                **ratio("tokens_per_round", tokens, rounds, least=1.0),
                "round_seconds": float(seconds.sum() / rounds.sum()) if seconds.any() else None,
                **ratio("speedup", tokens * (costs["plain_seconds"] if costs else 0), seconds),
            }
        )
    return rows


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    values, weights = zip(*weighted, strict=True)
    return float(np.average(values, weights=weights))

"""One pass over the logs, and the report that `--json` prints. docs/report.md lists its keys."""

from functools import partial
from typing import Any

from ...engines.log.schema import DROPPED, MAX_DRAFTS
from ...server.calibration import Calibration
from .acceptance import ByContext, ByMargin, ByPosition, Jumps, Latencies
from .advice import LOOKUP_ALONE, recommend
from .batches import costs_at, plan_batches, typical_batch
from .breakdown import ByConcurrency, BySource, Comparison
from .confidence import Reliability
from .costs import Costs, project, settle_costs
from .intervals import ratio
from .rounds import LOGGED, Log
from .settings import settle, uses_lookup
from .warnings import find_warnings

VERSION = 1
_DRAFTED = ("ok", "partial")


def analyse(log: Log, given: Costs, calibration: Calibration | None = None) -> dict[str, Any]:
    positions, contexts, margins = ByPosition(), ByContext(), ByMargin()
    jumps, latencies = Jumps(), Latencies()
    sources, concurrency, comparison = BySource(), ByConcurrency(), Comparison()
    served = Reliability()
    trial = Reliability(calibration) if calibration else None
    counted: list[Any] = [positions, contexts, margins, jumps, latencies, sources, concurrency, comparison]
    counted += [served, trial] if trial else [served]
    for batch in log.batches():
        for totals in counted:
            totals.add(batch)
    if calibration:
        log.check_logits()
        for identity, fingerprint in log.drafters():
            if identity:
                calibration.check_drafter(identity, fingerprint)

    by_position, latency = positions.summary(), latencies.summary()
    modes = {
        mode: _describe_mode(jumps, is_live)
        for is_live, mode in enumerate(("shadow", "live"))
        if jumps.rounds[is_live].any()
    }
    # Only a shadow log can be replayed at other verify lengths, so it leads when there are both.
    basis = "live" if list(modes) == ["live"] else "shadow"
    longest, by_concurrency = len(by_position), concurrency.summary(basis == "live")
    costs: dict[str, Any] | None
    if given.is_batched:
        costs = costs_at(typical_batch(by_concurrency), given, by_concurrency, longest)
    else:
        costs = settle_costs(given, log.runs.values(), longest)
    rivals = comparison.summary(log, longest, costs)
    alone = partial(project, jumps, log.overshoots[LOGGED], basis == "live", longest)
    advised = partial(comparison.project, "both", log, longest) if uses_lookup(rivals) else alone
    report: dict[str, Any] = {
        "format_version": VERSION,
        "logs": [str(path) for path in log.paths],
        **{f"{name}s": log.distinct(name) for name in ("engine", "target", "drafter", "fingerprint")},
        "runs": len(log.runs),
        "requests": log.requests,
        "unfinished_requests": log.unfinished_requests,
        "rounds": log.statuses.total(),
        "sampled_rounds": log.sampled_rounds,
        "partial_rounds": log.statuses["partial"],
        "partial_causes": dict(log.partial_causes.most_common()),
        "lookup_rounds": log.lookup_rounds,
        "missing_share": (log.statuses[DROPPED] + log.absent_rounds)
        / (log.statuses.total() + log.absent_rounds),
        "rounds_without_drafts": {
            name: count for name, count in log.statuses.most_common() if name not in _DRAFTED
        },
        "basis": basis,
        **{name: modes.get(basis, {}).get(name) for name in ("accepted_length", "accepted_length_interval")},
        "modes": modes,
        "by_position": by_position,
        "by_context": contexts.summary(),
        "by_source": sources.summary(log, basis == "live"),
        "by_concurrency": by_concurrency,
        "by_margin": margins.summary(),
        "calibration": served.summary(),
        "calibration_with_file": trial.summary() if trial else None,
        "latency_seconds": latency,
        "costs": costs,
        "by_verify_length": alone(costs),
        "by_batch_size": plan_batches(given, by_concurrency, longest, advised) if given.is_batched else [],
        "comparison": rivals,
        "worst_requests": log.worst_requests(),
        "skipped": log.skipped.kinds,
    }
    report["warnings"] = find_warnings(report, log)
    report["recommendation"] = recommend(report)
    report["lookup_alone"] = report["recommendation"]["headline"] == LOOKUP_ALONE
    report["settings"] = settle(report)
    return report


def _describe_mode(jumps: Jumps, is_live: int) -> dict[str, Any]:
    cell = is_live, MAX_DRAFTS
    rounds, accepted = jumps.rounds[cell], jumps.accepted[cell]
    return {
        "rounds": round(rounds.sum()),
        "accepted": round(accepted.sum()),
        "rounds_cut_short": round(jumps.unverified[cell].sum()),
        **ratio("accepted_length", rounds + accepted, rounds, least=1.0),
    }

"""One pass over the logs, and the report that `--json` prints. docs/report.md lists its keys."""

from typing import Any

from ...engines.log.schema import DROPPED, MAX_DRAFTS
from ...server.calibration import Calibration
from .acceptance import ByContext, ByMargin, ByPosition, Jumps, Latencies
from .advice import recommend
from .confidence import Reliability
from .costs import Costs, project, settle_costs
from .intervals import ratio
from .rounds import Log
from .warnings import find_warnings

VERSION = 1
_DRAFTED = ("ok", "partial")


def analyse(log: Log, given: Costs, calibration: Calibration | None = None) -> dict[str, Any]:
    positions, contexts, margins, jumps, latencies = (
        ByPosition(),
        ByContext(),
        ByMargin(),
        Jumps(),
        Latencies(),
    )
    served = Reliability()
    trial = Reliability(calibration) if calibration else None
    for batch in log.batches():
        for totals in (positions, contexts, margins, jumps, latencies, served, trial):
            if totals:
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
    costs = settle_costs(given, log.runs.values(), latency["mean"] if latency else 0.0, len(by_position))
    report = {
        "format_version": VERSION,
        "logs": [str(path) for path in log.paths],
        **{f"{name}s": log.distinct(name) for name in ("engine", "target", "drafter", "fingerprint")},
        "runs": len(log.runs),
        "requests": log.requests,
        "unfinished_requests": log.unfinished_requests,
        "rounds": log.statuses.total(),
        "sampled_rounds": log.sampled_rounds,
        "partial_rounds": log.statuses["partial"],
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
        "by_margin": margins.summary(),
        "calibration": served.summary(),
        "calibration_with_file": trial.summary() if trial else None,
        "latency_seconds": latency,
        "costs": costs,
        "by_verify_length": project(jumps, log.overshoots, basis == "live", len(by_position), costs),
        "worst_requests": log.worst_requests(),
        "skipped": log.skipped.kinds,
    }
    report["warnings"] = find_warnings(report, log)
    report["recommendation"] = recommend(report)
    return report


def _describe_mode(jumps: Jumps, is_live: int) -> dict[str, Any]:
    cell = is_live, MAX_DRAFTS
    rounds, accepted = jumps.rounds[cell], jumps.accepted[cell]
    return {
        "rounds": int(rounds.sum()),
        "accepted": int(accepted.sum()),
        "rounds_cut_short": int(jumps.unverified[cell].sum()),
        **ratio("accepted_length", rounds + accepted, rounds, least=1.0),
    }

"""The target verifies every draft, so a fault only makes a drafter look weak. These are the usual signs."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from ...engines.log.schema import DROPPED
from .confidence import TARGET_ERROR
from .rounds import Log

FAULTS = ("no_drafts", "near_zero_acceptance", "overconfident", "later_drafts_fail", "bad_values")
"""With one of these, the figures describe a fault and not the drafter."""

_ENOUGH = 50  # drafts, before a rate is taken as a sign
_REMEDIES = {
    "timeout": "raise the client's timeout, or give the sidecar a faster link or card",
    "unavailable": "check that the sidecar is up, and its address and keys",
    "catching_up": "the link is slow to carry prompts' taps",
    "full": "give the sidecar more `--slots`",
    "busy": "add a replica",
    "shed": "the sidecar is overloaded, so add a replica or raise the client's timeout",
    "unsupported_depth": "add the depth to the sidecar's `--depths`",
    "out_of_range": "check the sidecar's `--max-model-len`",
    "wrong_drafter": "a replica runs a drafter for other taps, or not the one that `identity` names",
}
_PARTIAL_CAUSES = {
    "window": "In {} the context was longer than the sidecar's window: raise its `--window`.",
    "outage": "In {} the sidecar had been down or restarted, and the request's earlier rows were not resent.",
    "prefix": "In {} the engine gave no taps for the prompt's start, as after a prefix-cache hit.",
}

Found = Iterator[tuple[str, str]]


def find_warnings(report: dict[str, Any], log: Log) -> list[dict[str, str]]:
    found = [
        *_of_acceptance(report),
        *_of_service(report),
        *_of_evidence(report, log),
        *_of_costs(report, log),
    ]
    if not any(code in FAULTS for code, _ in found):
        found += _of_confidences(report)
    return [{"code": code, "message": message} for code, message in found]


def _of_acceptance(report: dict[str, Any]) -> Found:
    if not report["by_position"]:
        yield "no_drafts", "No draft in these logs was scored. See the rounds without drafts."
        return
    first, *later = report["by_position"]
    if first["offered"] < _ENOUGH:
        return
    rate, expected = first["acceptance"], report["calibration"][0]["predicted"]
    causes = (
        "Check that the taps come from the drafter's layers and are not off by one layer or position, "
        "and that the target and its tokenizer are the ones it was trained for."
    )
    if rate < 0.1:
        yield "near_zero_acceptance", f"Only {rate:.1%} of first drafts are accepted. {causes}"
        return
    if rate < 0.5 * expected:
        message = f"The drafter expects {expected:.0%} of first drafts to be accepted, and {rate:.0%} are."
        yield "overconfident", f"{message} {causes} A very high sampling temperature does this too."
    if later and later[0]["reached"] >= _ENOUGH and later[0]["acceptance"] < 0.25 * rate:
        message = f"Acceptance falls from {rate:.0%} to {later[0]['acceptance']:.0%} at the second draft."
        yield "later_drafts_fail", f"{message} Check the checkpoint's block layout and its Markov head."
    if report["by_position"][-1]["survival"] > 0.95:
        yield "near_total_acceptance", "Nearly every draft is accepted. Check that the target is not looping."
    contexts = [
        row for row in report["by_context"] if row["offered"] >= _ENOUGH and row["acceptance_interval"]
    ]
    if contexts and contexts[-1]["acceptance_interval"][1] < 0.7 * max(
        row["acceptance_interval"][0] for row in contexts
    ):
        last = contexts[-1]
        message = (
            f"From {last['from']:,} tokens on, first-draft acceptance falls to {last['acceptance']:.0%}."
        )
        yield "falls_with_context", f"{message} Check the drafter's RoPE settings, window and trained length."


def _of_confidences(report: dict[str, Any]) -> Found:
    rows = [row for row in report["calibration_with_file"] or report["calibration"] if row["drafts"] >= 1000]
    if rows and rows[0]["auc"] is not None and rows[0]["auc"] < 0.6:
        message = f"Confidences barely tell good drafts from bad (AUC {rows[0]['auc']:.2f})."
        yield "uninformative_confidences", f"{message} Use a fixed verify length."
    elif wrong := [row for row in rows if row["error"] > max(TARGET_ERROR, 2 * row["noise"])]:
        worst = max(wrong, key=lambda row: row["error"])
        message = f"Confidences are off by {worst['error']:.1%} at draft {worst['position']}."
        yield "miscalibrated", f"{message} Run `dspark calibrate` before letting them choose verify lengths."


def _of_service(report: dict[str, Any]) -> Found:
    failures = {name: count for name, count in report["rounds_without_drafts"].items() if name != DROPPED}
    asked = report["rounds"] - report["rounds_without_drafts"].get(DROPPED, 0)
    if (bad := failures.get("bad_taps", 0) + failures.get("non_finite", 0)) > 0.01 * asked:
        message = f"In {bad:,} rounds the taps or the drafter's output were misshapen, NaN or infinite."
        yield "bad_values", f"{message} Check for float16 overflow in the target, and run `dspark doctor`."
    if (failed := sum(failures.values())) > 0.02 * asked:
        reason = next(iter(failures))
        remedy = f": {_REMEDIES[reason]}" if reason in _REMEDIES else ""
        message = f"{failed / asked:.0%} of rounds had no drafts, and the figures count them as such."
        yield "rounds_without_drafts", f"{message} The commonest reason is {reason}{remedy}."
    if report["partial_rounds"] > 0.1 * asked:
        message = f"{report['partial_rounds'] / asked:.0%} of rounds were drafted with history missing."
        causes = (
            _PARTIAL_CAUSES[name].format(f"{count:,}") for name, count in report["partial_causes"].items()
        )
        yield "partial_windows", f"{message} That lowers acceptance. {' '.join(causes)}"


def _of_evidence(report: dict[str, Any], log: Log) -> Found:
    if report["missing_share"] > 0.05:
        message = f"Shadow mode has no draft for {report['missing_share']:.0%} of positions."
        yield "missing_rounds", f"{message} The figures rest on the others, and so are less certain."
    live = report["modes"].get("live")
    if (
        live
        and report["basis"] == "live"
        and live["rounds_cut_short"] - report["requests"] > 0.05 * live["rounds"]
    ):
        message = "This live run did not verify all of its drafts, so longer verify lengths are understated."
        yield "drafts_not_verified", f"{message} Choose one from a shadow log."
    if report["requests"] < 10 or report["rounds"] < 500:
        yield (
            "small_sample",
            "There are under 10 requests or 500 rounds. Log more, of the traffic you expect.",
        )
    if any(len(report[name]) > 1 for name in ("drafters", "fingerprints", "targets")):
        yield "mixed_models", "The figures pool several drafters or targets. Choose one with `--drafter`."
    if 0.05 < report["sampled_rounds"] / report["rounds"] < 0.95:
        yield "mixed_sampling", "The figures pool greedy and sampled requests, and hold for this mix alone."
    if any(run.is_headless for run in log.runs.values()):
        message = "Some runs' first lines are missing, so their drafter and calibration are unknown."
        yield "unknown_runs", f"{message} Give rotated logs oldest first."


def _of_costs(report: dict[str, Any], log: Log) -> Found:
    if not report["costs"] or report["costs"]["source"] != "measured":
        return
    plain_steps = [run.costs.verify_seconds[0] for run in log.runs.values() if run.costs]
    if max(plain_steps) > 1.5 * min(plain_steps):
        yield "mixed_costs", "The runs' measured costs differ by over half. The speed-up uses their average."
    verify = report["costs"]["verify_seconds"]
    if any(
        seconds < 0.85 * dearest for seconds, dearest in zip(verify, accumulate(verify, max), strict=True)
    ):
        message = "The measured cost falls as more drafts are verified."
        yield "uneven_costs", f"{message} If the machine was busy, measure it again."

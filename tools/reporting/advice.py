"""The report's last word."""

from typing import Any

from .costs import best_row
from .settings import has_schedule
from .warnings import FAULTS

WORTHWHILE = 1.1  # a smaller speed-up is within the projection's own error, and costs a process and a card
LOOKUP_ALONE = "Use lookup alone"
_DEPENDS = "It depends on your verify cost"


def recommend(report: dict[str, Any]) -> dict[str, Any]:
    """`verdict` is enable, dont, fix, more_data or need_costs."""
    codes = {warning["code"] for warning in report["warnings"]}
    if codes.intersection(FAULTS):
        return _advice(
            "fix", "Don't switch it on yet", "The warnings point to a fault. Mend it, then log again."
        )
    advice = _for_the_drafter(report, codes)
    if report["comparison"]:
        advice = _beside_lookup(advice, report["comparison"])
    paying = has_schedule(report) and any(row["verify_length"] for row in report["by_batch_size"])
    if paying and advice["verdict"] == "dont" and advice["headline"] != LOOKUP_ALONE:
        advice["reason"] += " It would pay at other batch sizes, and the settings below draft only at those."
    return advice


def _beside_lookup(advice: dict[str, Any], comparison: dict[str, Any]) -> dict[str, Any]:
    """Lookup needs no card, so the sidecar must be worth having on top of it."""
    lookup, both = comparison["lookup"], comparison["both"]
    # Without costs, a round of lookup is known to cost no more than one with the sidecar.
    key, unit = ("speedup", "x") if both["speedup"] else ("tokens_per_round", " tokens a round")
    alone, sidecar = lookup[key], max(both[key], comparison["drafter"][key])
    if alone > 1 and sidecar < WORTHWHILE * alone and (alone >= WORTHWHILE or advice["verdict"] == "enable"):
        reason = (
            f"Lookup gives {alone:.2f}{unit} with no sidecar, against {sidecar:.2f}{unit} with one. "
            f"That is not the {WORTHWHILE - 1:.0%} more that would be worth a card."
        )
        return _advice("dont", LOOKUP_ALONE, reason, lookup if lookup["speedup"] else None)
    if both[key] <= comparison["drafter"][key]:
        return advice
    reason = f"With lookup beside it: {both[key]:.2f}{unit}. Lookup alone: {alone:.2f}{unit}."
    if advice["verdict"] in ("dont", "more_data") and both["speedup"] and both["speedup"] >= WORTHWHILE:
        reason = f"The drafter alone projects {comparison['drafter']['speedup']:.2f}x plain speed. {reason}"
        if both["speedup_interval"] and both["speedup_interval"][0] > 1:
            return _advice("enable", "Switch it on, with lookup", reason, both)
        return _advice("more_data", "Log more requests", reason, both)
    return advice | {"reason": f"{advice['reason']} {reason}"}


def _for_the_drafter(report: dict[str, Any], codes: set[str]) -> dict[str, Any]:
    rows = [row for row in report["by_verify_length"][1:] if row["speedup"] is not None]
    if (best := best_row(report["by_verify_length"])) is None:
        return _without_costs(report)
    speedup, interval, length = best["speedup"], best["speedup_interval"], best["verify_length"]
    spread = f" ({interval[0]:.2f}x to {interval[1]:.2f}x)" if interval else ""
    outcome = (
        f"Verifying {length} draft{'s' * (length > 1)} a round projects {speedup:.2f}x{spread} plain speed"
    )
    if interval and interval[1] < WORTHWHILE:
        if "drafts_not_verified" in codes:
            reason = f"{outcome}, but that takes unverified drafts for rejected. A shadow log would tell."
            return _advice("more_data", "Log in shadow mode", reason, best)
        if _could_pay_unpriced(report, rows[-1]):
            reason = f"{outcome}. More drafts could pay, but have no cost: {_how_to_price(report)}."
            return _advice("need_costs", _DEPENDS, reason)
        return _advice(
            "dont",
            "Don't switch it on",
            f"{outcome}, and no length does much better. {_why_not(report, best)}",
            best,
        )
    if interval and interval[0] > 1 and speedup >= WORTHWHILE:
        reason = f"{outcome}, at the load under which the costs were taken."
        return _advice("enable", "Keep it on" if report["basis"] == "live" else "Switch it on", reason, best)
    reason = f"{outcome}. That leaves open whether it gains {WORTHWHILE - 1:.0%}, the least worth having."
    return _advice("more_data", "Log more requests", reason, best)


def _without_costs(report: dict[str, Any]) -> dict[str, Any]:
    longest = report["by_verify_length"][-1]
    tokens, interval = longest["tokens_per_round"], longest["tokens_per_round_interval"]
    if interval and interval[1] < WORTHWHILE:
        reason = f"A round gives {tokens:.2f} tokens, too few to pay even if verifying were free."
        return _advice("dont", "Don't switch it on", reason)
    reason = (
        f"It is faster if a round with {longest['verify_length']} drafts, the draft call included, takes "
        f"less than {tokens:.2f} plain steps. There are no verify costs: {_how_to_price(report)}."
    )
    return _advice("need_costs", _DEPENDS, reason)


def _how_to_price(report: dict[str, Any]) -> str:
    if batch := (report["costs"] or {}).get("batch"):
        rows = batch * len(report["by_verify_length"])
        return (
            f"the table is too short for steps of {batch} requests. Measure with `--rows {rows}`, "
            "on a deployment whose `--max-num-seqs` is at least that"
        )
    if report["costs"] or report["engines"] == ["exllamav3"]:
        return "give them with `--verify-ms`"
    return (
        "give them with `--verify-ms`, or measure a vLLM deployment's with `dspark bench vllm` "
        "and give `--costs`"
    )


def _could_pay_unpriced(report: dict[str, Any], priced: dict[str, Any]) -> bool:
    """Whether the whole block would pay, if it cost no more than the longest length that has a cost."""
    longest = report["by_verify_length"][-1]
    speedup = priced["speedup"] * longest["tokens_per_round"] / priced["tokens_per_round"]
    return longest is not priced and bool(speedup >= WORTHWHILE)


def _why_not(report: dict[str, Any], row: dict[str, Any]) -> str:
    costs = report["costs"]
    verify = costs["verify_seconds"][row["verify_length"]] / costs["plain_seconds"]
    draft = costs["draft_seconds"] / costs["plain_seconds"]
    return (
        f"A round gives {row['tokens_per_round']:.2f} tokens, but verifying costs {verify:.2f} plain steps "
        f"and the draft call {draft:.2f}."
    )


def _advice(verdict: str, headline: str, reason: str, row: dict[str, Any] | None = None) -> dict[str, Any]:
    chosen = {name: row and row[name] for name in ("verify_length", "speedup", "speedup_interval")}
    return {"verdict": verdict, "headline": headline, "reason": reason, **chosen}

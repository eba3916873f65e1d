"""The advice as settings to paste."""

from itertools import groupby
from typing import Any

from ...engines.options import LIVE_SECONDS as ADAPTER_SECONDS
from ..speculation import LIVE_SECONDS as GENERATE_SECONDS

_HEADROOM = 2  # a timeout, over the slowest call that is expected


def uses_lookup(comparison: dict[str, Any] | None) -> bool:
    key = "speedup" if comparison and comparison["both"]["speedup"] else "tokens_per_round"
    return bool(comparison and comparison["both"][key] > comparison["drafter"][key])


def has_schedule(report: dict[str, Any]) -> bool:
    """Batched costs are a vLLM deployment's, and the transformers engine can stand in for its traffic."""
    return bool(report["by_batch_size"] and {"transformers", "vllm"}.intersection(report["engines"]))


def settle(report: dict[str, Any]) -> dict[str, Any]:
    """For `dspark generate`, vLLM and exllamav3. Each is None unless it is advised, for its own logs."""
    advice, comparison, engines = report["recommendation"], report["comparison"], report["engines"]
    settings: dict[str, Any] = {"generate": None, "vllm": None, "exllamav3": None}
    if report["lookup_alone"]:
        return settings | {"generate": "--lookup" if "transformers" in engines else None}
    lookup, length = uses_lookup(comparison) or bool(report["lookup_rounds"]), 0
    if advice["verdict"] == "enable":
        length = (comparison["both"] if uses_lookup(comparison) else advice)["verify_length"]
    batches = report["by_batch_size"] if has_schedule(report) else []
    timeout = _timeout(report, batches)
    options = {"endpoint": "ENDPOINT", **({"lookup": True} if lookup else {})}
    options |= {"timeout": timeout} if timeout > ADAPTER_SECONDS else {}
    if length and not batches and "transformers" in engines:
        settings["generate"] = f"--drafter ENDPOINT --verify-length {length}{' --lookup' * lookup}"
        settings["generate"] += f" --timeout {timeout}" * (timeout > GENERATE_SECONDS)
    if length and "exllamav3" in engines:
        settings["exllamav3"] = {"sidecar": options, "num_draft_tokens": length}
    if batches:  # small batches may pay though the logged ones don't
        length = max(row["verify_length"] for row in batches) * (advice["verdict"] in ("enable", "dont"))
    if length and (batches or "vllm" in engines):
        settings["vllm"] = {
            "method": "dspark_sidecar",
            "num_speculative_tokens": length,
            **({"num_speculative_tokens_per_batch_size": _schedule(batches)} if batches else {}),
            "speculator_options": options,
        }
    return settings


def _timeout(report: dict[str, Any], batches: list[dict[str, Any]]) -> float:
    """A shadow waits far longer than a live round, so the calls that it logged could all be late."""
    calls = [row["draft_seconds"] for row in batches if row["verify_length"]]
    calls += [report["costs"]["draft_seconds"]] if report["costs"] else []
    calls += [report["latency_seconds"]["p99"]] if report["latency_seconds"] else []
    return round(_HEADROOM * float(max(calls, default=0)), 2)


def _schedule(batches: list[dict[str, Any]]) -> list[list[int]]:
    """vLLM carries the last range on, so one with no drafts ends it where the cost table does."""
    unpriced = {"from": batches[-1]["below"], "below": batches[-1]["below"] + 1, "verify_length": 0}
    alike = (list(rows) for _, rows in groupby([*batches, unpriced], lambda row: row["verify_length"]))
    return [[rows[0]["from"], rows[-1]["below"] - 1, rows[0]["verify_length"]] for rows in alike]

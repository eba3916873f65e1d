"""The advice as settings to paste."""

from itertools import groupby
from typing import Any


def uses_lookup(comparison: dict[str, Any] | None) -> bool:
    key = "speedup" if comparison and comparison["both"]["speedup"] else "tokens_per_round"
    return bool(comparison and comparison["both"][key] > comparison["drafter"][key])


def settle(report: dict[str, Any]) -> dict[str, Any]:
    """`generate` has flags, and `vllm` a speculative config. Either is None if it is not advised."""
    advice, batches, comparison = report["recommendation"], report["by_batch_size"], report["comparison"]
    settings: dict[str, Any] = {"generate": None, "vllm": None}
    if advice["lookup_alone"]:
        return settings | {"generate": "--lookup" if "transformers" in report["engines"] else None}
    lookup, length = uses_lookup(comparison) or bool(report["lookup_rounds"]), 0
    if advice["verdict"] == "enable":
        length = (comparison["both"] if uses_lookup(comparison) else advice)["verify_length"]
    if length and not batches and report["engines"] != ["vllm"]:
        settings["generate"] = f"--drafter ENDPOINT --verify-length {length}{' --lookup' * lookup}"
    if batches:  # small batches may pay though the logged ones don't
        length = max(row["verify_length"] for row in batches) * (advice["verdict"] in ("enable", "dont"))
    if length and (batches or "vllm" in report["engines"]):
        settings["vllm"] = {
            "method": "dspark_sidecar",
            "num_speculative_tokens": length,
            **({"num_speculative_tokens_per_batch_size": _schedule(batches)} if batches else {}),
            "speculator_options": {"endpoint": "ENDPOINT", **({"lookup": True} if lookup else {})},
        }
    return settings


def _schedule(batches: list[dict[str, Any]]) -> list[list[int]]:
    """vLLM carries the last range on, so one with no drafts ends it where the cost table does."""
    unpriced = {"from": batches[-1]["below"], "below": batches[-1]["below"] + 1, "verify_length": 0}
    alike = (list(rows) for _, rows in groupby([*batches, unpriced], lambda row: row["verify_length"]))
    return [[rows[0]["from"], rows[-1]["below"] - 1, rows[0]["verify_length"]] for rows in alike]

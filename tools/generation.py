"""What the commands that generate have in common."""

import io
import logging
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ..engines.transformers import Completion, Engine


class TargetDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


MaxNewTokens = Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")]


def configure_output() -> None:
    """Our messages go to stderr. transformers' progress bars do so only on a terminal."""
    from transformers.utils.logging import disable_progress_bar

    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("dspark.engines.hub").setLevel(logging.INFO)  # a hub id's commit
    if not sys.stderr.isatty():
        disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may not fit the locale's encoding


def summarise(completions: Sequence["Completion"]) -> dict[str, Any]:
    """Counts and timings, pooled. The first token belongs to the prefill, so the speed leaves it out."""
    rounds = sum(each.rounds for each in completions)
    accepted = sum(each.accepted for each in completions)
    seconds = sum(each.decode_seconds for each in completions)
    decoded = sum(len(each.token_ids) - 1 for each in completions)
    waits = [wait for each in completions for wait in each.draft_seconds]
    return {
        "rounds": rounds,
        "accepted": accepted,
        "accepted_length": 1 + accepted / max(rounds, 1),
        "rounds_without_drafts": dict(
            sum((Counter(each.rounds_without_drafts) for each in completions), Counter())
        ),
        "partial_rounds": sum(each.partial_rounds for each in completions),
        "lookup_rounds": sum(each.lookup_rounds for each in completions),
        "lookup_accepted": sum(each.lookup_accepted for each in completions),
        "prefill_seconds": sum(each.prefill_seconds for each in completions),
        "decode_seconds": seconds,
        "round_trip_ms": 1000 * statistics.median(waits) if waits else None,
        "tokens_per_second": decoded / seconds if seconds else None,
    }


def as_record(completion: "Completion") -> dict[str, Any]:
    return {
        "token_ids": completion.token_ids,
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.prompt_tokens,
        **summarise([completion]),
        "offered_by_position": completion.offered_by_position,
        "accepted_by_position": completion.accepted_by_position,
    }


def describe_missed_rounds(summary: dict[str, Any]) -> str:
    missed = summary["rounds_without_drafts"]
    reasons = ", ".join(f"{reason} {count}" for reason, count in missed.items())
    return f"{sum(missed.values())} of {summary['rounds']} rounds had no drafts ({reasons})"


def warm_up(*engines: "Engine") -> None:
    """Pays first-call costs before anything is timed."""
    for engine in engines:
        engine.generate(["Hello"], max_new_tokens=8, stop_ids=())

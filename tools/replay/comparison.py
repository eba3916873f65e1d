"""Several drafters on one trace, side by side."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...drafter import Drafter
from ...drafter.checkpoint.reading import Checkpoint
from ...engines.trace.reader import TraceReader
from ...protocol.text import printable
from ..console import PlainConsole
from ..progress import progress_bar
from ..reporting.intervals import difference, ratio
from ..reporting.tables import Section, milliseconds, number, spread
from ..reporting.terminal import print_section
from .scoring import Score

VERSION = 1
_BY_SLOT = ("windows", "pages", "buffers")


def compare(
    path: Path, names: Sequence[str], lookup: bool, opening: dict[str, Any], loading: dict[str, Any]
) -> dict[str, Any]:
    """`opening` is for `Checkpoint`, and `loading` the rest of `Drafter.load`'s options."""
    with TraceReader(path) as trace:
        for name in names:  # so that the last one's misfit doesn't cost the others' time
            config = Checkpoint(name, headers_only=True, **opening).config
            try:
                trace.columns(config.tap_layers, config.hidden_size, config.vocab_size)
            except ValueError as error:
                raise ValueError(f"cannot replay {name}: {error}") from None
        rows, sums = [], []
        for name in names:
            row, rounds_and_tokens = _score(trace, name, lookup, opening | loading)
            gc.collect()  # one drafter is resident at a time
            torch.cuda.empty_cache()
            sums.append(rounds_and_tokens)
            rows.append(row | difference("gain", sums[-1], sums[0]))
    alone = {key: rows[0][key] for key in ("accepted_length", "accepted_length_interval") if len(rows) == 1}
    return {
        "format_version": VERSION,
        "trace": str(path),
        "target": trace.run.target,
        "lookup": lookup,
        "damaged_at": trace.damaged_at,
        **alone,
        "drafters": rows,
    }


def _score(
    trace: TraceReader, name: str, lookup: bool, options: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    drafter = Drafter.load(name, slots=1, progress=True, **options)
    drafter.capture()
    score = Score(drafter, trace, lookup)
    with progress_bar("Replaying", trace.size) as advance:
        score.run(advance)
    if not score.requests:
        raise ValueError(f"{trace.path} holds no request with an answer of two tokens or more")
    rounds, tokens = score.rounds, score.rounds + score.accepted
    row = {
        "drafter": name,
        "identity": drafter.info.identity,
        "fingerprint": drafter.info.fingerprint,
        "device": drafter.info.device,
        "requests": score.requests,
        "rounds": int(rounds.sum()),
        "accepted": int(score.accepted.sum()),
        **ratio("accepted_length", tokens.sum(0), rounds.sum(0), least=1.0),
        "by_source": [
            {"source": source, **ratio("accepted_length", tokens[index], rounds[index], least=1.0)}
            for source, index in score.sources.items()
            if any(score.sources)
        ],
        "partial_rounds": score.partial_rounds,
        "rounds_without_drafts": score.rounds_without_drafts,
        "weight_bytes": sum(size for part, size in drafter.memory_table().items() if part not in _BY_SLOT),
        "round_seconds": score.round_seconds,
    }
    return row, (tokens.sum(0), rounds.sum(0))


def print_comparison(result: dict[str, Any]) -> None:
    console, rows = PlainConsole(), result["drafters"]
    target, beside = printable(result["target"] or "the target"), " and lookup beside it" * result["lookup"]
    note = (
        f"{rows[0]['requests']:,} requests to {target}, with every draft verified{beside}. Brackets hold 95% "
        f"intervals, and a gain's is paired by request. A round is one request's, on {rows[0]['device']}."
    )
    headings = ["Drafter", "Accepted length", "Gain on the first", "Weights, MiB", "Round, ms"]
    lines: list[Sequence[str]] = [
        [
            printable(row["drafter"]),
            spread(row, "accepted_length", number),
            spread(row, "gain", "{:+.3f}".format) if index else "-",
            f"{row['weight_bytes'] / 2**20:,.1f}",
            milliseconds(row["round_seconds"]),
        ]
        for index, row in enumerate(rows)
    ]
    print_section(console, Section("drafters", "Drafters", note, headings, lines))
    if sources := [printable(each["source"]) or "unlabelled" for each in rows[0]["by_source"]]:
        lines = [
            [source, *(spread(row["by_source"][index], "accepted_length", number) for row in rows)]
            for index, source in enumerate(sources)
        ]
        headings = ["Source", *(printable(row["drafter"]) for row in rows)]
        print_section(console, Section("sources", "By source", "Accepted length.", headings, lines))
    for warning in _warnings(result):
        console.print(f"WARNING: {printable(warning, 400)}", style="yellow")


def _warnings(result: dict[str, Any]) -> list[str]:
    causes = {
        "partial_rounds": "lacked context: it is longer than --window, or its rows were never recorded",
        "rounds_without_drafts": "had no drafts: they are past the drafter's length limit, or gave NaN",
    }
    found = [
        f"{row[key]:,} of {row['rounds']:,} rounds of {row['drafter']} {cause}"
        for row in result["drafters"]
        for key, cause in causes.items()
        if row[key]
    ]
    if result["damaged_at"] is not None:
        found.append(f"the trace is damaged at byte {result['damaged_at']:,}, and was read only that far")
    return found

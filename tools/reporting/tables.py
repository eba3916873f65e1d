"""The report in words and tables, for the terminal and the page alike. Everything here is plain text."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...protocol.text import printable
from .settings import uses_lookup

Report = dict[str, Any]

_LONGEST_NAME = 80
_MOST_NAMES = 3


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    note: str
    headings: Sequence[str]
    rows: list[Sequence[str]]
    chosen_row: int | None = None


def describe_source(report: Report) -> list[tuple[str, str]]:
    modes = " and ".join(report["modes"]) or "shadow"
    counts = ", ".join(_count(report[f"{name}s"], name) for name in ("round", "request", "run"))
    drafters, fingerprints = ([each[:12] for each in report[name]] for name in ("drafters", "fingerprints"))
    maths = f" (fingerprint {_names(fingerprints)})" if fingerprints else ""
    return [
        ("Target", _names(report["targets"])),
        ("Drafter", _names(drafters) + maths),
        ("Logs", _names(report["logs"])),
        ("Read", f"{counts} ({modes}; {_names(report['engines'])})"),
    ]


def describe_lengths(report: Report) -> list[tuple[str, str]]:
    labels = {"shadow": "Accepted length", "live": "Live accepted length"}
    return [(labels[mode], spread(row, "accepted_length", number)) for mode, row in report["modes"].items()]


def describe_settings(report: Report) -> list[tuple[str, str]]:
    settings, found = report["settings"], []
    if flags := settings["generate"]:
        found.append(("dspark generate", flags))
    if config := settings["vllm"]:
        found.append(("vllm serve", f"--speculative-config '{json.dumps(config)}'"))
    if keywords := settings["exllamav3"]:
        options, drafts = json.dumps(keywords["sidecar"]), keywords["num_draft_tokens"]
        found.append(("with_sidecar", ", ".join(f"{key}={value!r}" for key, value in keywords.items())))
        found.append(
            ("dspark.engines.exllamav3.tabby", f"--sidecar-options '{options}' --sidecar-drafts {drafts}")
        )
    return found


def describe_skipped(skipped: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for kind, entry in skipped.items():
        name = kind.replace("_", " ")
        if entry["count"] == 1:
            name = name.replace("lines", "line").replace("files", "file").replace("rounds", "round")
        first = "" if entry["count"] == 1 else "first: "
        lines.append(f"Skipped {entry['count']:,} {name} ({first}{printable(entry['first'], 300)}).")
    return lines


def sections(report: Report) -> list[Section]:
    builders = [_comparison, _speed, _batches, _sources, _concurrency, _positions, _contexts, _margins]
    builders += [_calibration, _latency, _undrafted, _worst]
    return [section for build in builders if (section := build(report)).rows]


def label_range(row: dict[str, Any]) -> str:
    start, stop = row["from"], row["below"]
    if type(start) is int:
        return f"{start:,}+" if stop is None else f"{start:,} to {stop - 1:,}"
    return f"{start:g}+" if stop is None else f"{start:g} to {stop:g}"


def _comparison(report: Report) -> Section:
    names = {"drafter": "The drafter", "lookup": "Lookup alone", "both": "Both"}
    is_priced = bool(report["costs"])
    return Section(
        "comparison",
        "The drafter and lookup",
        "Lookup copies from the request's own text, and needs no sidecar. With both, each round takes the "
        "likelier drafts. Other tables are of the drafter alone, unless they say so.",
        ["Drafts from", "Accepted length", *(["Best verify length", "Speed-up"] if is_priced else [])],
        [
            [names[way], spread(row, "accepted_length", number)]
            + ([str(row["verify_length"]), spread(row, "speedup", number, "x")] if is_priced else [])
            for way, row in (report["comparison"] or {}).items()
        ],
    )


def _sources(report: Report) -> Section:
    columns = {"Accepted length": "accepted_length"}
    if report["comparison"]:
        columns |= {"Lookup alone": "lookup_accepted_length", "Both": "both_accepted_length"}
    return Section(
        "sources",
        "Accepted length by source",
        "By the prompts' own labels, with every draft verified.",
        ["Source", "Rounds", *columns],
        [
            [printable(row["source"], _LONGEST_NAME) or "unlabelled", f"{row['rounds']:,}"]
            + [spread(row, key, number) for key in columns.values()]
            for row in report["by_source"]
        ],
    )


def _concurrency(report: Report) -> Section:
    rows = report["by_concurrency"]
    return Section(
        "concurrency",
        "By concurrency",
        "By the requests that shared a call to the sidecar.",
        ["Requests", "Rounds", "Accepted length", "Mean call, ms"],
        [
            [
                _requests(row),
                f"{row['rounds']:,}",
                spread(row, "accepted_length", number),
                milliseconds(row["call_seconds"]),
            ]
            for row in rows
            if rows[-1]["from"] > 1
        ],
    )


def _batches(report: Report) -> Section:
    return Section(
        "batches",
        "Verify length by batch size",
        "Each range is judged at its largest size, and only for the drafts that the cost table reaches. "
        "Past the largest logged batch, a call is taken to grow in proportion."
        + " Lookup is beside the drafter here."
        * uses_lookup(report["comparison"]),
        ["Requests", "Plain step, ms", "Call, ms", "Drafts priced", "Best speed-up", "Verify"],
        [
            [
                _requests(row),
                milliseconds(row["plain_seconds"]),
                milliseconds(row["draft_seconds"]),
                str(row["priced_drafts"]),
                spread(row, "speedup", number, "x"),
                str(row["verify_length"]),
            ]
            for row in report["by_batch_size"]
        ],
    )


def _requests(row: dict[str, Any]) -> str:
    return str(row["from"]) if row["below"] == row["from"] + 1 else label_range(row)


def _speed(report: Report) -> Section:
    note = "Accepted length is 1 + accepted drafts / rounds, so the target's own token counts. "
    if report["basis"] == "shadow":
        note += "Each row replays the jumps that live speculation would make."
    else:
        note += "A live log cannot be replayed, so shorter lengths reuse its anchors and are approximate."
    if report["lookup_rounds"]:
        note += f" {report['lookup_rounds']:,} live rounds verified a copy from lookup, and count here too."
    if costs := report["costs"]:
        note += (
            f" Costs are {costs['source']}: a plain step takes {milliseconds(costs['plain_seconds'])} ms, "
            f"and each round includes a draft call of {milliseconds(costs['draft_seconds'])} ms."
        )
        if "batch" in costs:
            note += f" They are a whole step's, at the logs' usual {_count(costs['batch'], 'request')}."
    rows: list[Sequence[str]] = [
        [str(row["verify_length"]), spread(row, "accepted_length", number)]
        + ([milliseconds(row["round_seconds"]), spread(row, "speedup", number, "x")] if costs else [])
        for row in report["by_verify_length"]
        if report["by_position"]
    ]
    headings = ["Drafts verified", "Accepted length", *(["Round, ms", "Speed-up"] if costs else [])]
    title = f"{'Speed-up' if costs else 'Accepted length'} by verify length"
    return Section("speed", title, note, headings, rows, report["recommendation"]["verify_length"])


def _positions(report: Report) -> Section:
    return Section(
        "positions",
        "Acceptance by draft position",
        "Acceptance is among drafts whose predecessors were all accepted. Survival is among all that were "
        "offered. Drafts past a request's end are in neither.",
        ["Draft", "Offered", "Acceptance", "Survival"],
        [
            [
                str(row["position"]),
                f"{row['offered']:,}",
                spread(row, "acceptance", _percent, "%"),
                spread(row, "survival", _percent, "%"),
            ]
            for row in report["by_position"]
        ],
    )


def _contexts(report: Report) -> Section:
    return Section(
        "contexts",
        "Acceptance by context length",
        "A steep fall means that the drafter does not cope with long contexts.",
        ["Tokens", "Rounds", "First draft", "Accepted length"],
        [
            [
                label_range(row),
                f"{row['offered']:,}",
                spread(row, "acceptance", _percent, "%"),
                spread(row, "accepted_length", number),
            ]
            for row in report["by_context"]
        ],
    )


def _margins(report: Report) -> Section:
    return Section(
        "margins",
        "Acceptance by margin",
        "A margin is a draft's logit less the runner-up's. In a healthy drafter, acceptance rises with it.",
        ["Margin", "Drafts", "Acceptance"],
        [
            [label_range(row), f"{row['reached']:,}", spread(row, "acceptance", _percent, "%")]
            for row in report["by_margin"]
        ],
    )


def _calibration(report: Report) -> Section:
    headings = ["Draft", "Predicted", "Observed", "Error", "Noise", "AUC"]
    rows: list[Sequence[str]] = [
        [str(row["position"])]
        + [f"{_percent(row[name])}%" for name in ("predicted", "observed", "error", "noise")]
        + ["-" if row["auc"] is None else f"{row['auc']:.3f}"]
        for row in report["calibration"]
    ]
    if trial := report["calibration_with_file"]:
        headings.insert(4, "With file")
        errors = (f"{_percent(row['error'])}%" for row in trial)
        rows = [[*row[:4], error, *row[4:]] for row, error in zip(rows, errors, strict=True)]
    note = (
        "Predicted survival is the running product of confidences. Error is its mean gap from the observed "
        "one over ten bins, and noise is the error that chance alone would show. AUC is 0.5 for a guess."
    )
    return Section("calibration", "Calibration", note, headings, rows)


def _latency(report: Report) -> Section:
    latency, names = report["latency_seconds"], ("mean", "p50", "p90", "p99", "max")
    rows: list[Sequence[str]] = []
    if latency:
        rows.append([f"{latency['calls']:,}", *(milliseconds(latency[name]) for name in names)])
    note = "As the engine saw it, the link and any queue included."
    return Section("latency", "Draft call latency, ms", note, ["Calls", *names], rows)


def _undrafted(report: Report) -> Section:
    return Section(
        "undrafted",
        "Rounds without drafts",
        "Each counts as a round of one token, except those dropped: only shadow mode drops, under load.",
        ["Reason", "Rounds", "Share"],
        [
            [printable(reason), f"{count:,}", f"{count / report['rounds']:.1%}"]
            for reason, count in report["rounds_without_drafts"].items()
        ]
        or [["none", "0", "0.0%"]],
    )


def _worst(report: Report) -> Section:
    return Section(
        "worst",
        "Requests that gain least",
        "By the engine's request id.",
        ["Request", "Rounds", "Accepted length"],
        [
            [printable(row["request"], _LONGEST_NAME), f"{row['rounds']:,}", number(row["accepted_length"])]
            for row in report["worst_requests"]
        ],
    )


def spread(row: dict[str, Any], name: str, show: Callable[[float], str], unit: str = "") -> str:
    value, interval = row[name], row[f"{name}_interval"]
    if value is None:
        return "-"
    if not interval or show(interval[0]) == show(interval[1]):
        return f"{show(value)}{unit}"
    return f"{show(value)}{unit} [{show(interval[0])}, {show(interval[1])}]"


def number(value: float) -> str:
    return f"{value:.2f}"


def _percent(value: float) -> str:
    return f"{100 * value:.1f}"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.{2 if seconds < 0.01 else 1}f}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _names(names: Iterable[str]) -> str:
    shown = [printable(name, _LONGEST_NAME) for name in names]
    more = f" and {len(shown) - _MOST_NAMES:,} more" if len(shown) > _MOST_NAMES else ""
    return ", ".join(shown[:_MOST_NAMES]) + more or "unknown"

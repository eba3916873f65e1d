"""The results as a Markdown page to post."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from .plan import Row

MARK = "<!-- dspark bench card -->"


def render_page(results: dict[str, Any]) -> str:
    blocks = [MARK, f"# dspark on {results['machine']['hardware']}", _machine(results)]
    if results["form"] == "short":
        blocks.append(
            "**This is the short form: tiny drafters and few samples, which say nothing of speed.**"
        )
    parts = results["parts"].items()
    outcomes = (
        [name, part["status"], part.get("seconds", ""), part.get("error", "")] for name, part in parts
    )
    blocks.append(_table(["Part", "Outcome", "Seconds", "Note"], outcomes))
    for name, part in parts:
        if part["rows"] and name in _SECTIONS:
            blocks += _SECTIONS[name](part["rows"])
    return "\n\n".join(blocks) + "\n"


def _machine(results: dict[str, Any]) -> str:
    machine = results["machine"]
    facts = {"Date": results["date"], "Host": machine["host_processor"]}
    if "memory_bytes" in machine:
        facts["Card"] = f"{machine['multiprocessors']} multiprocessors, {machine['memory_bytes'] >> 20:,} MiB"
        facts["Free at the start"] = f"{machine['free_bytes'] >> 20:,} MiB"
        facts["Driver"] = machine["driver"] or "unknown"
    if "read_bytes_per_s" in machine:
        facts["Measured read bandwidth"] = f"{machine['read_bytes_per_s'] / 1e9:,.0f} GB/s"
    if "error" in machine:
        facts["Problem"] = " ".join(machine["error"].split())
    facts["Versions"] = ", ".join(
        f"{name} {version}" for name, version in machine["versions"].items() if version
    )
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def _compile(rows: list[Row]) -> list[str]:
    spilling = sorted({row["name"] for row in rows if row["local_bytes"]})
    return ["## Kernels", f"{len(rows)} compiled. Spilling registers: {', '.join(spilling) or 'none'}."]


def _doctor(rows: list[Row]) -> list[str]:
    failed = [[row["family"], row["name"], row["detail"]] for row in rows if not row["passed"]]
    summary = f"{len(rows) - len(failed)} of {len(rows)} checks passed, on the {rows[0]['backend']} back end."
    return ["## Doctor", summary, *([_table(["Family", "Failed check", "Detail"], failed)] if failed else [])]


def _text(rows: list[Row]) -> list[str]:
    columns = {
        "Passage": "passage",
        "Accepted length": "accepted_length",
        "Its rounds": "decoded_rounds",
        "Drafts compared": "compared",
        "Near ties": "near_ties",
        "Other differences": "disagreements",
        "Largest margin error": "largest_margin_error",
    }
    return [
        "## Real text",
        "The bundled drafter on SmolLM2's recorded answers, against float32 on the CPU.",
        _table(list(columns), ([row[key] for key in columns.values()] for row in rows)),
    ]


def _rounds(rows: list[Row], launches: str = "default") -> list[str]:
    first, broken_down = rows[0], [row for row in rows if "component_ms" in row]
    cells = (
        [
            f"{row['batch']}{', sampled' * row['sampled']}",
            *row["replay_ms"].values(),
            row["eager_ms"]["p50"],
            f"{row['eager_ms']['p50'] / row['replay_ms']['p50']:.2f}x",
            row["samples"],
        ]
        for row in rows
        if "replay_ms" in row
    )
    blocks = [
        f"## Rounds of {first['weights']}, with {launches} launches",
        f"Random weights, {first['context_rows']:,} context rows a request, "
        f"{first['resident_bytes'] >> 20:,} MiB resident. A round inserts and drafts. Times are in ms.",
        _table(["Batch", "Graph p50", "Graph p99", "Eager p50", "Eager / graph", "Samples"], cells),
    ]
    if broken_down:
        times = [row["component_ms"] for row in broken_down]
        headings = ["Each timed alone", *(f"Batch {row['batch']}" for row in broken_down)]
        blocks.append(_table(headings, ([name, *(each[name] for each in times)] for name in times[0])))
    return blocks


def _tuned_rounds(rows: list[Row]) -> list[str]:
    tuning, *timed = rows
    counts = f"Tuning made {len(tuning['new_choices'])} new choices, and had no time for {tuning['untimed']}."
    return [*(_rounds(timed, "tuned") if timed else ()), counts]


def _server(rows: list[Row]) -> list[str]:
    cells = (
        [
            row["batch"],
            *row["round_trip_ms"].values(),
            row["drafter_ms"]["p50"],
            row["overhead_ms"]["p50"],
            row["samples"],
        ]
        for row in rows
    )
    return [
        "## Round trip",
        f"From a client to a server of {rows[0]['weights']} and back, by a socket file. Times are in ms.",
        _table(["Batch", "p50", "p99", "In the drafter", "The rest", "Samples"], cells),
    ]


def _products(rows: list[Row]) -> list[str]:
    blocks = [
        f"## Products beside {rows[0]['rival']}",
        "Median µs, ours / theirs, and in brackets how many times as fast ours is.",
    ]
    for weights, of_drafter in groupby(rows, lambda row: row["weights"]):
        products = [list(each) for _, each in groupby(of_drafter, lambda row: row["product"])]
        cells = (
            [
                each[0]["product"],
                f"{each[0]['in_features']}x{each[0]['out_features']} {each[0]['format']}",
                min(row["samples"] for row in each),
                *(
                    f"{r['ours_us']:.0f} / {r['rival_us']:.0f} ({r['rival_us'] / r['ours_us']:.2f}x)"
                    for r in each
                ),
            ]
            for each in products
        )
        sizes = (f"{row['rows']} rows" for row in products[0])
        blocks.append(_table([weights, "Shape", "Fewest samples", *sizes], cells))
    return blocks


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        text = f"{value:.2f}" if isinstance(value, float) else " ".join(str(value).split())
        return text[:300].replace("|", r"\|").replace("<", r"\<")

    lines = (headings, ["-"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


_SECTIONS: dict[str, Callable[[list[Row]], list[str]]] = {
    "compile": _compile,
    "doctor": _doctor,
    "text": _text,
    **dict.fromkeys(("v41", "dense", "dense-exl3"), _rounds),
    **dict.fromkeys(("v41-tuned", "dense-tuned"), _tuned_rounds),
    "server": _server,
    **dict.fromkeys(("cublas", "exllamav3"), _products),
}

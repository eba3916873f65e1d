"""Tables and a plot of `dspark bench graphs`' results."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from ...console import PlainConsole
from ...figures import save_figure

_MIB = 1 << 20


def show(results: dict[str, Any]) -> None:
    console, keys = PlainConsole(), results["keys"]
    console.print(_title(results))
    steps = _table(
        "step", "eager\np50", "\np99", "replay\np50", "\np99", "launches", "MiB\nread", "of\nbandw."
    )
    for key in keys:
        times = (f"{key[kind][point]:.2f}" for kind in ("eager_ms", "replay_ms") for point in ("p50", "p99"))
        read = f"{key['bytes_read'] / _MIB:,.0f}"
        steps.add_row(_label(key), *times, str(key["launches"]), read, f"{key['bandwidth_share']:.0%}")
    console.print(steps)
    console.print(
        "Times are in ms. A round is an insert and a draft in one graph; steps are batch/depth/n_out.\n"
        f"Each request has {results['context_rows']:,} context rows. "
        f"Measured read bandwidth: {results['bandwidth_bytes_per_s'] / 1e9:,.0f} GB/s."
    )
    if results["device"] == "cpu":
        console.print(
            "A CPU has no graphs: its replay runs the same step again, and torch ops count as launches."
        )

    rounds = _longest_rounds(keys)
    parts = _table("ms, each timed alone", *(_label(key).replace(" ", "\n") for key in rounds))
    for name in _components(rounds):
        parts.add_row(name, *(f"{key['component_ms'][name]:.2f}" for key in rounds))
    if "experts" in rounds[0]["component_ms"]:
        parts.add_row("(routed experts a stage)", *(f"{key['experts_per_stage']:.1f}" for key in rounds))
    console.print(parts)

    memory = _table("memory", "MiB")
    totals = {
        "total": sum(results["memory_bytes"].values()),
        "peak resident set": results["peak_rss_bytes"],
        "reserved on the card": results["cuda_reserved_bytes"],
    }
    for name, size in (results["memory_bytes"] | totals).items():
        if size:
            memory.add_row(name, f"{size / _MIB:,.1f}", style="bold" if name == "total" else None)
    console.print(memory)
    for name, ratio in results["ratios"].items():
        console.print(f"{name}: {ratio:.2f}")


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    keys, rounds = results["keys"], _longest_rounds(results["keys"])
    figure = Figure(figsize=(12, 2 + 0.28 * max(len(keys), 10)), layout="constrained")
    figure.suptitle(_title(results), parse_math=False)
    latency, breakdown = figure.subplots(1, 2)
    for offset, kind in ((-0.2, "eager"), (0.2, "replay")):
        times = [key[f"{kind}_ms"] for key in keys]
        whiskers = [[0] * len(keys), [time["p99"] - time["p50"] for time in times]]
        rows = [row + offset for row in range(len(keys))]
        latency.barh(rows, [time["p50"] for time in times], 0.4, xerr=whiskers, label=kind, ecolor="grey")
    latency.set_yticks(range(len(keys)), [_label(key) for key in keys])
    latency.invert_yaxis()
    latency.set(xlabel="ms: p50, with a whisker to p99", ylabel="batch/depth/n_out")
    latency.legend()
    bottoms = [0.0] * len(rounds)
    for name in _components(rounds):
        heights = [key["component_ms"][name] for key in rounds]
        breakdown.bar([_label(key) for key in rounds], heights, bottom=bottoms, label=name)
        bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    breakdown.set(ylabel="ms, each component timed alone")
    breakdown.legend(reverse=True, loc="upper left", bbox_to_anchor=(1, 1))
    save_figure(figure, path, "bench graphs")


def _title(results: dict[str, Any]) -> str:
    return f"{results['weights']} on {results['hardware']}: {results['backend']}, {results['dtype']}"


def _label(key: dict[str, Any]) -> str:
    if not key["batch"]:
        return f"insert {key['insert_rows']}"
    return f"{'round' if key['insert_rows'] else 'draft'} {key['batch']}/{key['depth']}/{key['n_out']}"


def _longest_rounds(keys: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One for each batch size. Keys are sorted, so the last of each is the longest."""
    return list({key["batch"]: key for key in keys if key["batch"]}.values())


def _components(rounds: list[dict[str, Any]]) -> list[str]:
    times = rounds[0]["component_ms"]
    return sorted(times, key=times.get, reverse=True)


def _table(first: str, *numeric: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in numeric:
        table.add_column(header, justify="right")
    return table

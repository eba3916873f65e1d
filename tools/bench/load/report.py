"""Shows what `dspark bench load` measured."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ...figures import save_figure


def show(results: dict[str, Any]) -> None:
    table = Table(title=_title(results))
    for heading in ("requests", "drafts/s", "of peak", "p50 ms", "p99 ms", "a request's share"):
        table.add_column(heading, justify="right")
    table.add_column("without drafts")
    for row in results["levels"]:
        total = sum(row["statuses"].values())
        lost = ((name, count) for name, count in row["statuses"].items() if name not in ("ok", "partial"))
        table.add_row(
            f"{row['offered']:,}",
            f"{row['drafts_per_second']:,.0f}",
            f"{row['share_of_peak']:.0%}",
            *(f"{row['latency_ms'][rank]:.1f}" for rank in ("p50", "p99")),
            f"{row['least_share']:.0%} to {row['most_share']:.0%}",
            ", ".join(f"{count / total:.0%} {name}" for name, count in lost),
        )
    table.caption = "A draft here is one request's block. A share is the part of its steps that got one."
    console = Console(markup=False, emoji=False)
    console.print(table)
    if results["fits"] == results["slots"]:
        console.print(
            "Every slot fits the deadline. To see overload, give more slots or a shorter --timeout."
        )
    elif not results["fits"]:
        console.print("Not even one request fits the deadline. Give a longer --timeout.")


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    levels = results["levels"]
    offered = [row["offered"] for row in levels]
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(_title(results), parse_math=False)
    rate, latency = figure.subplots(1, 2)
    rate.plot(offered, [row["drafts_per_second"] for row in levels], "o-")
    for rank in ("p50", "p99"):
        latency.plot(offered, [row["latency_ms"][rank] for row in levels], "o-", label=rank)
    latency.axhline(results["timeout_ms"], color="grey", label="deadline")
    for axes, label in ((rate, "drafted blocks a second"), (latency, "wait for a step, ms")):
        axes.axvline(results["fits"], color="grey", linestyle=":", label="fits the deadline")
        axes.set(xlabel="requests offered", ylabel=label, xlim=0, ylim=0)
        axes.legend()
    save_figure(figure, path, "bench load")


def _title(results: dict[str, Any]) -> str:
    timing = f"{results['timeout_ms']:g} ms, with {results['pass_ms']:g} ms between steps"
    return f"{results['drafter']}: {results['fits']:,} requests fit {timing}"

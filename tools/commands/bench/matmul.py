"""`dspark bench matmul`: our EXL3 kernels beside exllamav3's and torch's dense product."""

from typing import Annotated, Any

import typer

from ...options import AsJson, Device, print_result


def command(
    device: Device = None,
    rounds: Annotated[int, typer.Option(help="Turns that each kernel takes.", min=1)] = 11,
    rotate_mib: Annotated[
        int, typer.Option(help="Weights that each kernel cycles through; keep it above the cache.", min=1)
    ] = 200,
    as_json: AsJson = False,
) -> None:
    """Time EXL3 products at the size of a V4.1 expert, and measure their error."""
    from ...bench.matmul import cpu, cuda
    from ...bench.matmul.common import Plan
    from ...machine import chosen_device, hardware_name, package_versions

    chosen = chosen_device(device)
    plan = Plan(rounds=rounds, rotate_bytes=rotate_mib << 20)
    report = cuda.measure(plan, chosen) if chosen.type == "cuda" else cpu.measure(plan)
    report |= {"device": str(chosen), "hardware": hardware_name(chosen), "versions": package_versions()}
    print_result(report, as_json, _show)


def _show(report: dict[str, Any]) -> None:
    from itertools import groupby

    from rich import box
    from rich.console import Console
    from rich.table import Table

    def ratio(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}x"

    console = Console()
    console.print(
        f"{report['workload']} on {report['hardware']}. Gw/s: billion weights a second.",
        markup=False,
        highlight=False,
    )
    for (bits, rows), results in groupby(report["results"], lambda result: (result["bits"], result["rows"])):
        table = Table("kernel", "dtype", title=f"K{bits}, {rows} row{'s' * (rows > 1)}", box=box.SIMPLE_HEAD)
        for heading in ("ms", "Gw/s", "error", "vs peer", "2 threads"):
            table.add_column(heading, justify="right")
        for result in results:
            remark = "(default)" if result.get("default") else result["version"] or ""
            table.add_row(
                f"{result['kernel']} {remark}".strip(),
                result["dtype"],
                f"{result['ms']:.3f}",
                f"{result['weights_per_second'] / 1e9:.1f}",
                f"{result['error']:.1e}",
                ratio(result["vs_peer"]),
                ratio(result.get("two_thread_speedup")),
            )
        console.print(table)
    for note in report["notes"]:
        console.print(note, markup=False, highlight=False)

"""`dspark bench kernels`: what a full-size round asks of a card, found without one."""

import json
from typing import Annotated

import typer

from .._options import SYNTHETIC_NAMES, AsJson


def command(
    synthetic: Annotated[str, typer.Option(help=f"The drafter: {SYNTHETIC_NAMES}.")] = "v41",
    architecture: Annotated[int, typer.Option(help="86 for an RTX 3090, or 90 for an H100.")] = 86,
    as_json: AsJson = False,
) -> None:
    """Compile a full-size round without a GPU, and list its launches, registers and memory."""
    from rich.console import Console
    from rich.table import Table

    from .._machine import package_versions

    if package_versions()["triton"] is None:
        raise ValueError("this needs Triton, which comes with CUDA builds of torch; or `pip install triton`")
    from ._full_size import audit

    results = audit(synthetic, architecture)
    if as_json:
        print(json.dumps(results))
        return
    table = Table(
        "kernel", "variants", "registers", "shared bytes", "spilled bytes", caption="The most of any variant"
    )
    for name in dict.fromkeys(kernel["name"] for kernel in results["kernels"]):
        variants = [kernel for kernel in results["kernels"] if kernel["name"] == name]
        most = (
            max(kernel[field] for kernel in variants)
            for field in ("registers", "shared_bytes", "local_bytes")
        )
        table.add_row(name, str(len(variants)), *(f"{value:,}" for value in most))
    Console().print(table)
    print(f"sm_{architecture} allows {results['shared_limit_bytes']:,} shared bytes.")
    print(f"A batch-1 round is {results['round_launches']} launches.")
    memory = results["memory_bytes"]
    parts = ", ".join(f"{name} {size / 2**20:,.0f}" for name, size in memory.items() if size)
    print(f"Resident: {sum(memory.values()) / 2**20:,.0f} MiB ({parts}).")

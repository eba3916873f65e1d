"""`dspark bench kernels`: what a full-size round asks of a card, found without one."""

from typing import Annotated, Any

import typer

from ...options import SYNTHETIC_NAMES, AsJson, parse_counts, print_result


def command(
    synthetic: Annotated[str, typer.Option(help=f"The drafter: {SYNTHETIC_NAMES}.")] = "v41",
    architecture: Annotated[int, typer.Option(help="86 for an RTX 3090, or 90 for an H100.")] = 86,
    batch_sizes: Annotated[str, typer.Option(help="Count the bytes of a round at these sizes.")] = "1,4,16",
    as_json: AsJson = False,
) -> None:
    """Compile a full-size round without a GPU, and list its launches, registers, bytes and memory."""
    sizes = parse_counts(batch_sizes, "--batch-sizes")
    from ...machine import package_versions

    if package_versions()["triton"] is None:
        raise ValueError("this needs Triton, which comes with CUDA builds of torch; or `pip install triton`")
    from ...bench.full_size import audit

    results = audit(synthetic, architecture, sizes)
    print_result(results, as_json, _show)


def _show(results: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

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
    print(f"sm_{results['architecture']} allows {results['shared_limit_bytes']:,} shared bytes.")

    table = Table("batch", "round", "launches", "MB read", "MB loaded", "distinct experts")
    for each in results["rounds"]:
        experts = f"{each['distinct_experts']:.1f}" if each["distinct_experts"] else ""
        for kind in ("greedy", "sampled"):
            sizes = (f"{each[kind][field] / 1e6:,.0f}" for field in ("bytes_read", "bytes_loaded"))
            table.add_row(str(each["batch"]), kind, str(each[kind]["launches"]), *sizes, experts)
    Console().print(table)
    print("A byte is read once in each launch that needs it, and loaded once in each program. Assumed:")
    for assumption in results["assumptions"]:
        print(f"- {assumption}")
    if results["guessed"]:
        print(f"- With no rule to go by, these count roughly: {', '.join(results['guessed'])}.")
    ratios = (f"{each['sampled_over_greedy']:.3f}x at batch {each['batch']}" for each in results["rounds"])
    print(f"A sampled round reads, of a greedy one's bytes: {', '.join(ratios)}.")

    print(f"A batch-1 round is {results['round_launches']} launches.")
    for kind, step in results["full_step"].items():
        print(
            f"With default options, a {kind} step of {step['requests']} requests takes "
            f"{step['draft_graphs']} draft graph(s), {step['insert_graphs']} insert graph(s) "
            f"and {step['eager_launches']} eager launches."
        )
    for title, key in (("Resident on the card", "memory_bytes"), ("In host memory", "host_memory_bytes")):
        parts = ", ".join(f"{name} {size / 2**20:,.0f}" for name, size in results[key].items() if size)
        print(f"{title}: {sum(results[key].values()) / 2**20:,.0f} MiB ({parts}).")

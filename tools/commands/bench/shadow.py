"""`dspark bench shadow`: what non-blocking shadow mode costs an engine, even with its sidecar frozen."""

from typing import Annotated, Any

import typer
from rich.table import Table

from ...bench.lockstep import PromptsOption, chosen_prompts
from ...console import PlainConsole
from ...generation import MaxNewTokens, configure_output
from ...options import AsJson, print_result
from ...sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar


def command(
    prompts: PromptsOption = None,
    drafter: DrafterOption = BUNDLED_DRAFTER,
    target: TargetOption = None,
    max_new_tokens: MaxNewTokens = 96,
    seconds: Annotated[float, typer.Option(min=0, help="Decoding time in each of the two states.")] = 30,
    flood: Annotated[int, typer.Option(min=16, help="Made-up positions for the memory check.")] = 100_000,
    as_json: AsJson = False,
) -> None:
    """Time inside the shadow hook against the engine's step, and its memory, with a frozen sidecar."""
    texts = chosen_prompts(prompts)
    with private_sidecar(drafter) as sidecar, PlainConsole(stderr=True).status("Measuring"):
        from ...bench.shadow_timing import measure

        configure_output()
        target = target or sidecar.default_target()
        report = {"target": target, "drafter": drafter}
        report |= measure(sidecar, target, texts, max_new_tokens, seconds, flood)
    print_result(report, as_json, _print_report)


def _print_report(report: dict[str, Any]) -> None:
    table = Table("Sidecar", "Step, ms", "Hook, ms", "Longest", "Share", "Against plain")
    for state in ("running", "frozen"):
        row = report[state]
        table.add_row(
            state,
            f"{row['step_ms']:.1f}",
            f"{row['hook_ms']:.3f}",
            f"{row['longest_hook_ms']:.1f}",
            f"{row['hook_share']:.2%}",
            f"{row['step_over_plain']:.3f}x",
        )
    console, memory = PlainConsole(), report["memory"]
    console.print(f"{report['target']} on {report['hardware']}", table)
    console.print("Share: of the step, spent in the hook.")
    console.print("Against plain: the whole step, over that of an engine without a shadow, taking turns.")
    for state in ("running", "frozen"):
        counts = ", ".join(f"{count} {status}" for status, count in report[state]["rounds"].items())
        console.print(f"Positions logged while {state}: {counts}.")
    growth = ", ".join(f"{each / 1e6:.1f}" for each in memory["growth_bytes"])
    console.print(
        f"Frozen, through {memory['positions']:,} positions and {memory['tap_bytes'] / 1e6:,.0f} MB of taps, "
        f"resident memory was up by {growth} MB at each quarter."
    )
    if not (report["running"]["same_as_plain"] and report["frozen"]["same_as_plain"]):
        console.print("WARNING: the text differs from plain decoding's")

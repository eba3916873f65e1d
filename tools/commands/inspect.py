"""`dspark inspect`: what a checkpoint is and what it needs, from its headers alone."""

from typing import Annotated, Any

import typer

from ..options import AsJson, Window, opens_checkpoint, print_result

_MIB = 1 << 20


@opens_checkpoint
def command(
    checkpoint: Annotated[str, typer.Argument(help="A folder, a hub id, or `demo`.")],
    slots: Annotated[int, typer.Option(min=1, help="The requests to size the windows for.")] = 16,
    window: Window = None,
    dtype: Annotated[
        str, typer.Option(help="Of the windows: bfloat16, as on CUDA, or float32.")
    ] = "bfloat16",
    as_json: AsJson = False,
    **opening: Any,
) -> None:
    """Show a checkpoint's family, taps, block, formats and memory. No weights are read or downloaded."""
    from ...drafter.checkpoint.reading import Checkpoint
    from ..inspection import describe

    opened = Checkpoint(checkpoint, headers_only=True, **opening)
    facts = describe(opened, slots, window, dtype)
    print_result(facts, as_json, _show)


def _show(facts: dict[str, Any]) -> None:
    from rich import box
    from rich.table import Table

    from ..console import PlainConsole

    layers = f" of {facts['target_layers']}" if facts["target_layers"] else ""
    limit = (
        "a limit, set by --window or the longest context"
        if facts["window_is_limit"]
        else "all that it was trained to see"
    )
    taps = ", ".join(map(str, facts["tap_layers"]))
    confidence = "yes" if facts["confidence_head"] else "none"
    summary = Table.grid(padding=(0, 2))
    for row in {
        "family": f"{facts['family']}, {facts['stages']} layers",
        **({"commit": facts["commit"]} if facts["commit"] else {}),
        "target": facts["target"] or "not named",
        "taps": f"{facts['hidden_size']:,} wide, entering layers {taps}{layers}",
        "block": f"{facts['block_size']} rows, {facts['drafts']} drafts",
        "vocabulary": f"{facts['draft_vocab_size']:,} of the target's {facts['vocab_size']:,} tokens",
        "heads": f"Markov: {facts['markov_head']}; confidence: {confidence}",
        **({"selector": f"among {facts['selector_top_k']} candidates"} if facts["selector_top_k"] else {}),
        "window": f"{facts['window']:,} rows, {limit}",
        "keys not read": ", ".join(facts["unread_keys"]) or "none",
    }.items():
        summary.add_row(*row)

    memory = Table("component", "stored as", box=box.SIMPLE_HEAD, pad_edge=False)
    memory.add_column("MiB", justify="right")
    notes = {name: ", ".join(formats) for name, formats in facts["formats"].items()}
    notes |= {name: f"{notes[name]}, from the target" for name in facts["borrowed"]}
    notes["windows"] = f"{facts['dtype']}, {facts['slots']} slots and a scratch one"
    notes["pages"] = f"{facts['pool_rows']:,} rows; spare memory adds more"
    notes["self-check"] = "a copy of the head, at start-up"
    notes["working memory"] = "an allowance, without the CUDA context"
    for name, size in facts["memory_bytes"].items():
        memory.add_row(name, notes[name], f"{size / _MIB:,.1f}")
    memory.add_row("total", "", f"{facts['total_bytes'] / _MIB:,.1f}", style="bold")
    memory.add_row(
        "on a card", "the embedding stays on the host", f"{facts['card_bytes'] / _MIB:,.1f}", style="bold"
    )
    PlainConsole().print(summary, memory)

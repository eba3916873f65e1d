"""`dspark demo`: the whole system in one command."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...protocol.text import harmless
from ..generation import MaxNewTokens, as_record, configure_output, describe_missed_rounds, summarise, warm_up
from ..options import AsJson
from ..sidecar import BUNDLED_DRAFTER, DrafterOption, TargetOption, private_sidecar

if TYPE_CHECKING:
    from ...engines.transformers import Completion, Engine

_PROMPT = "Write a Python function that checks whether a number is prime, and explain how it works."
_DRAFTED = "bold green"


def command(
    prompt: Annotated[str, typer.Option(help="What to ask the target.")] = _PROMPT,
    max_new_tokens: MaxNewTokens = 128,
    drafter: DrafterOption = BUNDLED_DRAFTER,
    target: TargetOption = None,
    as_json: AsJson = False,
) -> None:
    """Start a sidecar with the bundled drafter, and answer a prompt with and without it."""
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    out, progress = Console(quiet=as_json, highlight=False), Console(stderr=True)
    with private_sidecar(drafter) as sidecar:
        with progress.status("Loading the target and starting the sidecar"):
            import torch

            from ...engines.transformers import Engine

            configure_output()
            target = target or sidecar.default_target()
            plain = Engine.load(target, dtype=torch.float32)
            info = sidecar.wait_ready()
            speculative = Engine(plain.model, plain.tokenizer, client=sidecar.client)
            warm_up(speculative, plain)
        drafted = _stream_answer(speculative, prompt, max_new_tokens, out)
        with progress.status("Answering again without the drafter"):
            [undrafted] = plain.generate([prompt], max_new_tokens=max_new_tokens)
    record = {
        **as_record(drafted),
        "plain_tokens_per_second": summarise([undrafted])["tokens_per_second"],
        "same_as_plain": drafted.token_ids == undrafted.token_ids,
        "target": target,
        "backend": info.backend,
    }
    if as_json:
        print(json.dumps(record))
    else:
        out.print(_figures(record))


def _stream_answer(engine: "Engine", prompt: str, max_new_tokens: int, out: Console) -> "Completion":
    # Without colour, as in a pipe, brackets mark the drafts.
    opening, closing = ("", "") if out.color_system else ("[", "]")
    out.print(Text(f"> {prompt}", "bold"))
    out.print(Text.assemble("Accepted drafts look ", (f"{opening}like this{closing}", _DRAFTED), ".\n"))
    in_drafts = False
    for token in engine.stream([prompt], max_new_tokens=max_new_tokens):
        mark = "" if token.drafted == in_drafts else opening if token.drafted else closing
        in_drafts = token.drafted
        out.print(Text(mark + harmless(token.text), _DRAFTED if in_drafts else ""), end="", soft_wrap=True)
    out.print(Text(f"{closing if in_drafts else ''}\n"))
    assert token.completion is not None
    return token.completion


def _figures(record: dict[str, Any]) -> Table:
    rows = {"Target": record["target"], "Drafter back end": record["backend"]}
    if record["rounds"]:
        counts = f"{record['accepted']} drafts accepted in {record['rounds']} rounds"
        rows["Accepted length"] = f"{record['accepted_length']:.2f} tokens a round ({counts})"
        rows["Round trip"] = f"{record['round_trip_ms']:.1f} ms (median)"
    speed, plain_speed = record["tokens_per_second"], record["plain_tokens_per_second"]
    if speed and plain_speed:
        rows["With the drafter"] = f"{speed:.1f} tokens/s ({speed / plain_speed:.2f}x)"
        rows["Without it"] = f"{plain_speed:.1f} tokens/s"
    rows["Text"] = "the same both ways" if record["same_as_plain"] else "DIFFERS without the drafter"
    if record["rounds_without_drafts"]:
        rows["Warning"] = describe_missed_rounds(record)
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        table.add_row(Text(name, "bold"), Text(str(value)))
    return table

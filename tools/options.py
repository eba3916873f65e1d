"""Command-line options that several commands share."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one, else cpu")
]
Dtype = Annotated[
    str | None, typer.Option(help="float32 or bfloat16.", show_default="bfloat16 on CUDA, float32 on a CPU")
]
SYNTHETIC_NAMES = (
    "v41, v4, qwen3-8b or dflash2 (for Qwen3.8-27B) in EXL3; any of them with -native, as first published; "
    "or dflash2-w4a16"
)
Window = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Context rows that a dense drafter keeps per slot.",
        show_default="all, or at most 4096 if every layer slides",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        help="The target's folder or hub id, for a drafter that borrows its embedding or head.",
        show_default="the one in config.json",
    ),
]
BlockLayout = Annotated[
    str | None,
    typer.Option(help="Where config.json doesn't say: the row that gives the first draft, anchor or mask."),
]
TapIds = Annotated[
    str | None,
    typer.Option(help="Where config.json doesn't say: whether a tap is the listed layer's input or output."),
]
IgnoreKeys = Annotated[
    str | None,
    typer.Option(help="Unknown keys of config.json that you know not to matter, with commas between them."),
]

# The drafter's own bounds, repeated so that a slip is caught before torch and the weights are loaded.
_MOST = {"--batch-sizes": 256, "--depths": 16, "--n-outs": 16, "--insert-rows": 4096, "--requests": 65536}


def opens_checkpoint(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command, as its `**opening`, the options of `Checkpoint` that it doesn't declare itself."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    shared = {"target": Target, "block_layout": BlockLayout, "tap_ids": TapIds, "ignore_keys": IgnoreKeys}
    for name in (name for name in shared if name not in signature.parameters):
        own.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=shared[name])
        )
    vars(command)["__signature__"] = signature.replace(parameters=own)
    return command


def print_result(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def parse_counts(text: str, option: str) -> list[int]:
    parts = re.split(r"[,\s]+", text.strip(", []()"))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", part) and int(part) <= _MOST[option] for part in parts):
        raise ValueError(
            f"{option} takes positive integers up to {_MOST[option]} with commas between them, such as 4,5, "
            f"not {text!r}"
        )
    return sorted({int(part) for part in parts})

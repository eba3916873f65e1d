"""`dspark distill`: trains a small drafter on text that its target writes."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..options import AsJson


class Family(StrEnum):
    deepseek_v41 = "deepseek_v41"
    dense = "dense"


def command(
    dest: Annotated[Path, typer.Argument(help="The new checkpoint folder, in bf16: quantise it next.")],
    target: Annotated[str, typer.Option(help="A transformers causal LM: a folder or a hub id.")],
    family: Annotated[
        Family, typer.Option(help="The drafter's architecture. dense is Qwen3's, in speculators' format.")
    ] = Family.deepseek_v41,
    prompts: Annotated[
        Path | None, typer.Option(help='One {"prompt": ...} a line. Without it the target writes its own.')
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Prompts to answer.", show_default="the whole file, or 4608")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The length cap of each answer.")] = 144,
    steps: Annotated[int, typer.Option(min=1, help="Training steps, of 576 anchors each.")] = 3000,
    tap_layers: Annotated[
        str | None, typer.Option(help="The layers that taps enter, such as 2,14,29.", show_default="four")
    ] = None,
    corpus: Annotated[
        Path | None,
        typer.Option(help="Where answers and taps are kept, and reused from.", show_default="DEST.corpus"),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[str, typer.Option(help="Use float32 on a CPU without bf16 instructions.")] = "bfloat16",
    compiled: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Faster steps, after some minutes of compiling.")
    ] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    as_json: AsJson = False,
) -> None:
    """Train a small drafter for a target model."""
    from ..distillation.pipeline import Plan, distil
    from ..prompts import for_greedy_answers, read_prompts

    try:
        layers = None if tap_layers is None else tuple(map(int, tap_layers.split(",")))
    except ValueError:
        raise ValueError(f"--tap-layers takes whole numbers with commas, not {tap_layers!r}") from None
    plan = Plan(
        family=family,
        target=target,
        prompts=None if prompts is None else for_greedy_answers(read_prompts(prompts), keep_length=False),
        count=count,
        new_tokens=max_new_tokens,
        steps=steps,
        tap_layers=layers,
        corpus=corpus or Path(f"{dest.resolve()}.corpus"),
        device=device,
        dtype=dtype,
        compiled=compiled,
        seed=seed,
    )
    summary = distil(plan, dest)
    if as_json:
        print(json.dumps(summary))
        return
    print(f"Trained on {summary['answer_tokens']:,} tokens of {summary['texts']:,} answers; wrote {dest}.")
    if summary["held_out_accepted"] is not None:
        print(f"Drafts accepted per anchor on held-out answers: {summary['held_out_accepted']:.2f}")
    print(f"The corpus in {plan.corpus} serves to train again, and to calibrate `dspark quantize`.")

"""`dspark generate`: the transformers engine on a file of prompts."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocol.text import harmless
from ..generation import MaxNewTokens, TargetDtype, as_record, configure_output
from ..options import AsJson
from ..speculation import Speculation

if TYPE_CHECKING:
    from ...engines.transformers import Completion, Token


def command(
    target: Annotated[str, typer.Option(help="The target model: a folder or a hub id.")],
    prompts: Annotated[Path, typer.Option(help='One {"prompt": ...} or {"messages": [...]} a line.')],
    drafter: Annotated[
        str | None, typer.Option(help="The sidecar's endpoint. Without one, decoding is plain.")
    ] = None,
    lookup: Annotated[
        bool, typer.Option("--lookup", help="Also draft by copying from the prompt and the answer so far.")
    ] = False,
    max_new_tokens: MaxNewTokens = 128,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Also end an answer at this text. Repeatable.")
    ] = None,
    stop_id: Annotated[
        list[int] | None, typer.Option(min=0, help="Also end an answer at this token. Repeatable.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="The target's device. Default: CUDA if any.")] = None,
    dtype: Annotated[
        TargetDtype | None, typer.Option(help="Default: float32 on a CPU, else the checkpoint's.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(help="Seconds to wait for a round's drafts.", show_default="1, or 10 with --shadow"),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts that share a drafter call.")] = 1,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="0 keeps every token.")] = 0,
    top_p: Annotated[float, typer.Option(help="1 keeps every token.")] = 1.0,
    frequency_penalty: Annotated[float, typer.Option(help="Taken off a logit per earlier use.")] = 0.0,
    presence_penalty: Annotated[float, typer.Option(help="Taken off a used token's logit once.")] = 0.0,
    repetition_penalty: Annotated[float | None, typer.Option(help="Default: the target's own.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeat exactly.")] = None,
    draft_temperature: Annotated[float, typer.Option(help="Above 0, the sidecar samples its drafts.")] = 0.0,
    shadow: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Decode plainly, and score the drafts into this log.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="Speculate, and add each round to this log.")] = None,
    log_token_ids: Annotated[
        bool, typer.Option("--log-token-ids", help="Log the drafts and tokens too, which reveal the answers.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="TRACE", help="Also save taps and tokens, for `dspark replay`.")
    ] = None,
    record_mib: Annotated[int, typer.Option(min=1, help="The size at which the trace ends.")] = 8192,
    verify_length: Annotated[
        str | None,
        typer.Option(
            metavar="N|auto",
            help="Drafts to verify in a round. `auto` picks by confidence and cost.",
            show_default="all",
        ),
    ] = None,
    verify_threshold: Annotated[
        float | None, typer.Option(help="Verify the drafts with at least this chance of becoming output.")
    ] = None,
    costs: Annotated[
        Path | None,
        typer.Option(help="A cost table to use. If the file is missing, it is measured and saved."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a file of prompts with a transformers model, verifying a sidecar's drafts."""
    from ..prompts import read_prompts

    entries = read_prompts(prompts)
    if stop and not all(stop):
        raise ValueError("--stop takes text that is not empty")
    options = Speculation(
        drafter,
        shadow,
        log,
        log_token_ids,
        verify_length,
        verify_threshold,
        costs,
        lookup,
        record,
        record_mib,
    )

    import torch

    from ...engines.transformers import Engine, Sampling
    from ...engines.transformers.stops import string_tuple

    configure_output()
    sampling = Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        repetition_penalty=repetition_penalty,
        seed=seed,
        draft_temperature=draft_temperature,
    )
    with options.connect(timeout) as parts:
        torch_dtype = getattr(torch, dtype) if dtype else None
        engine = Engine.load(target, device=device, dtype=torch_dtype, batch_size=batch_size, **parts)
        tokens = engine.stream(
            entries,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            stop_ids=engine.stop_ids.union(stop_id or ()),
            stop_strings=(*string_tuple(engine.model.generation_config.stop_strings), *(stop or ())),
        )
        options.prepare(engine, sampling)
        completions = _print_answers(_in_prompt_order(tokens), as_json)
        options.log_costs(engine, sampling, completions)
    options.print_summary(completions)


def _in_prompt_order(tokens: Iterable["Token"]) -> Iterator["Token"]:
    """Streams the earliest unfinished answer, and holds its batch mates' tokens until their turn."""
    held: defaultdict[int, deque[Token]] = defaultdict(deque)
    current = 0
    for token in tokens:
        held[token.prompt_index].append(token)
        while held[current]:
            due = held[current].popleft()
            current += due.completion is not None
            yield due


def _print_answers(tokens: Iterable["Token"], as_json: bool) -> list["Completion"]:
    completions = []
    for token in tokens:
        if not as_json:
            print(harmless(token.text), end="\n\n" if token.completion else "", flush=True)
        if token.completion:
            completions.append(token.completion)
            if as_json:
                print(json.dumps(as_record(token.completion)), flush=True)
    return completions

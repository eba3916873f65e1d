"""Several engines answering one prompt in turns, so that drift and noise hit them all alike."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...engines.prompt import Prompt

if TYPE_CHECKING:
    from ...engines.transformers import Completion, Engine

PromptsOption = Annotated[
    Path | None, typer.Option(help='One {"prompt": ...} a line.', show_default="a few built-in ones")
]

# Maths, code and chat in turn, so that a run cut short by its time limit still has each kind.
_PROMPTS = (
    "A crate holds 24 jars. A shop orders 15 crates and sells 290 jars. How many are left? Show each step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Explain to a new colleague why backups should be tested.",
    "A cyclist rides 18 km in 45 minutes. How far does she ride in 2 hours? Think step by step.",
    "Write a Python class for a stack with push, pop and peek.",
    "Write a short email that asks a landlord to mend a dripping tap.",
    "Nora saves $12 a week for 9 weeks and then spends $35. How much does she have? Show your working.",
    "Write a Python function that counts the vowels in a string, with tests.",
    "Compare travelling by train with travelling by plane.",
    "Solve 3x + 7 = 31 for x, step by step, and check the answer.",
    "Write a SQL query that lists each customer with their number of orders, and explain it.",
    "Tell a short story about a lighthouse keeper who finds a map.",
)


def chosen_prompts(path: Path | None) -> list[Prompt]:
    """A file is shuffled, since it may be sorted by kind and the run may not reach its end."""
    from ..prompts import for_greedy_answers, read_prompts

    if path is None:
        return list(map(Prompt, _PROMPTS))
    texts = for_greedy_answers(read_prompts(path), keep_length=True)
    return random.Random(0).sample(texts, len(texts))


def answer_in_lockstep(
    engines: Mapping[str, "Engine"], prompt: Prompt, max_new_tokens: int, rng: random.Random
) -> dict[str, "Completion"]:
    """Each gives one token in every turn, in a new order. An engine times only its own rounds."""
    streams = {
        name: engine.stream([prompt], max_new_tokens=max_new_tokens) for name, engine in engines.items()
    }
    completions = {}
    while streams:
        for name in rng.sample(list(streams), len(streams)):
            if completion := next(streams[name]).completion:
                completions[name] = completion
                del streams[name]
    return completions

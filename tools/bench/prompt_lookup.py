"""Prompt lookup, the drafter that needs no model, replayed over a finished greedy answer."""

from collections.abc import Sequence

LONGEST_NGRAM = 3
RULE = (
    f"copy what followed the latest earlier occurrence, in the prompt or the answer so far, of the last "
    f"{LONGEST_NGRAM} tokens, or failing that of fewer, down to one"
)


def replay_prompt_lookup(prompt: Sequence[int], answer: Sequence[int], depth: int) -> tuple[int, int]:
    """Rounds and accepted drafts, counted as the engine counts them, at up to `depth` drafts a round."""
    text = [*prompt, *answer]
    known = len(prompt) + 1  # the prefill gives the first token
    rounds = accepted = 0
    while known < len(text):
        for draft, truth in zip(_look_up(text[:known], depth), text[known:], strict=False):
            if draft != truth:
                break
            accepted += 1
            known += 1
        rounds += 1
        known += 1
    return rounds, accepted


def _look_up(text: list[int], depth: int) -> list[int]:
    for size in range(LONGEST_NGRAM, 0, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return text[end : end + depth]
    return []

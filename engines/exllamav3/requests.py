"""One job of the generator, as the sidecar knows it. A requeued job stays the same request."""

import secrets
from array import array
from typing import Any

from ...client import Step
from ..log.schema import EndReason

# exllamav3 numbers images' tokens from the same start in every process.
_THIS_PROCESS = secrets.token_hex(16)


class Request:
    def __init__(self, job: Any, target: str, prefix_cache: bool) -> None:
        """`target` is the model's folder. With `prefix_cache`, its steps carry its tokens."""
        self.job, self.id = job, str(job.serial_number)
        self.tokens = array("q", self._text(0))  # through the anchor
        self.temperature = _temperature(job.sampler)
        apart = (getattr(job, "cache_salt", None), _THIS_PROCESS if job.embeddings else None)
        self.scope, self._prefix_cache = repr((target, *apart)), prefix_cache
        self.ending: EndReason = "aborted"  # unless the generator reports another

    def advance(self) -> list[int]:
        """Returns the tokens that a pass added. There are none if a banned string took earlier ones back."""
        del self.tokens[len(self.job.sequences[0].sequence_ids) :]
        added = self._text(len(self.tokens))
        self.tokens.extend(added)
        return added

    def step(self, taps: Any, position: int, anchor: int | None = None) -> Step:
        tokens = self.tokens if self._prefix_cache else None
        return Step(self.id, taps, position, anchor, tokens=tokens, scope=self.scope)

    def _text(self, start: int) -> list[int]:
        return self.job.sequences[0].sequence_ids.torch()[0, start:].tolist()


def _temperature(sampler: Any) -> float:
    """For the log. A sampler is a stack of steps, whose last may be one fused kernel."""
    temperature = 1.0
    for step in getattr(sampler, "steps", ()):
        is_fused_greedy = hasattr(step, "MODE_GREEDY") and step.mode == step.MODE_GREEDY
        if is_fused_greedy or type(step).__name__ == "SS_Argmax":
            return 0.0
        temperature *= getattr(step, "temperature", 1.0) / getattr(step, "inv_temp", 1.0)
    return temperature

"""Where each request's text ends. vLLM says so late, without a reason, and may decode past the end first."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..log.schema import EndReason


class Rules(NamedTuple):
    temperature: float
    stop_ids: frozenset[int]
    last_position: int


class Endings:
    def __init__(self, max_model_len: int) -> None:
        self._unknown = Rules(0.0, frozenset(), max_model_len - 1)
        self._rules: dict[str, Rules] = {}
        self._ended: set[str] = set()

    def add(self, request: Any) -> None:
        self._ended.discard(request.req_id)  # streaming input carries a request on
        if (sampling := request.sampling_params) is not None:
            stop_ids = frozenset({sampling.eos_token_id, *(sampling.stop_token_ids or ())} - {None})
            last = self._unknown.last_position
            if sampling.max_tokens is not None:
                last = min(last, request.prompt_len + sampling.max_tokens - 1)
            self._rules[request.req_id] = Rules(float(sampling.temperature), stop_ids, last)

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._rules.pop(request_id, None)
            self._ended.discard(request_id)

    def temperature(self, request_id: str) -> float:
        return self._rules.get(request_id, self._unknown).temperature

    def cut(
        self, request_id: str, position: int, tokens: Sequence[int]
    ) -> tuple[list[int], EndReason | None]:
        """Of the new tokens from `position` on, those that are output; and why, if they are the last."""
        if request_id in self._ended:
            return [], None
        rules = self._rules.get(request_id, self._unknown)
        for index, token in enumerate(tokens):
            if token in rules.stop_ids or position + index >= rules.last_position:
                self._ended.add(request_id)
                return list(tokens[: index + 1]), "stop" if token in rules.stop_ids else "length"
        return list(tokens), None

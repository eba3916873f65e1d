"""What a reply's types cannot check: whether it answers what was asked."""

from dataclasses import fields
from typing import Any

from ..protocol.arguments import MAX_TOP_K
from ..protocol.info import Limits
from ..protocol.messages import HelloReply, RawStepReply, Result, StepReply, decode_as, read_as
from ..protocol.statuses import ENTRY_STATUSES, MESSAGE_STATUSES, Status
from .steps import Draft

_STATUSES = {status.value: status for status in ENTRY_STATUSES + MESSAGE_STATUSES}
_FAILED = Status.FAILED
_SUM_TOLERANCE = 1e-4


def read_status(name: str) -> Status:
    """A status from a later release counts as a failure, as the contract asks."""
    return _STATUSES.get(name, _FAILED)


def read_detail(detail: str | None) -> str:
    detail = detail[:300] if detail else ""
    return detail if detail.isprintable() else "".join(filter(str.isprintable, detail))


def read_hello(header: dict[str, Any]) -> HelloReply:
    if type(info := header.get("info")) is dict:  # nil means the default
        header["info"] = {name: value for name, value in info.items() if value is not None}
    hello = read_as(HelloReply, header)
    if any(field.name not in header["info"]["limits"] for field in fields(Limits)):
        raise ValueError("the handshake lacks some of the server's limits")
    return hello


def read_damaged_reply(frame: Any) -> StepReply[Any]:
    """A result that is not sound becomes its ValueError."""
    reply: StepReply[Any] = decode_as(RawStepReply, frame)
    for index, result in enumerate(reply.results):
        try:
            reply.results[index] = decode_as(Result, result)
        except ValueError as error:
            reply.results[index] = error
    return reply


def read_draft(
    result: Result, status: Status, least: int, most: int, margins: bool, vocab_size: int
) -> Draft:
    ids, confidences, gaps = result.ids or [], result.confidences or [], (margins and result.margins) or []
    if not least <= len(ids) <= most or max(ids) >= vocab_size:
        raise ValueError("the ids are outside the vocabulary, or not as many as were asked for")
    if len(confidences) != len(ids) or (margins and len(gaps) != len(ids)):
        raise ValueError("the confidences and margins are not one for each id")
    return Draft(status, ids, confidences, gaps)


def read_candidates(result: Result, draft: Draft, vocab_size: int) -> None:
    """Adds them to `draft`. The target's distribution is exact only if these are what it was drawn from."""
    all_ids, all_chances = result.candidate_ids or [], result.candidate_probabilities or []
    if not len(all_ids) == len(all_chances) == len(draft.ids):
        raise ValueError("the candidates are not one list for each sampled draft")
    for drawn, ids, chances in zip(draft.ids, all_ids, all_chances, strict=True):
        if drawn not in ids or max(ids) >= vocab_size or len(set(ids)) != len(ids):
            raise ValueError("a draft's candidates are not distinct tokens that include it")
        if len(ids) > MAX_TOP_K:
            raise ValueError("a draft has more candidates than can be asked for")
        if len(chances) != len(ids) or abs(sum(chances) - 1) > _SUM_TOLERANCE:
            raise ValueError("a draft's candidates do not have positive probabilities that sum to 1")
    draft.candidate_ids, draft.candidate_probabilities = all_ids, all_chances

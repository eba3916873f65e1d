"""Validates what a server sends. Nothing of a reply is used before it has passed through here."""

from dataclasses import fields
from math import inf
from typing import Any

from ..protocol.info import Limits, ServerInfo
from ..protocol.statuses import Status
from .steps import Draft

_CLIENTS_OWN = (
    Status.TIMEOUT,
    Status.UNAVAILABLE,
    Status.CATCHING_UP,
    Status.WRONG_DRAFTER,
    Status.BAD_REPLY,
)
_STATUSES = {status.value: status for status in Status if status not in _CLIENTS_OWN}
_FAILED = Status.FAILED
_LEAST_CHANCE = 2.0**-149  # the least that stays positive in float32
_SUM_TOLERANCE = 1e-4
_TEXTS = ("family", "identity", "device", "dtype", "kv_format", "backend")
_SIZES = ("hidden_size", "vocab_size", "block_size", "window", "max_model_len", "slots")


def read_status(reply: Any) -> Status:
    """A status from a later release counts as a failure, as the contract asks."""
    if type(reply) is not dict or type(reply.get("status")) is not str:
        raise ValueError("a status is missing")
    return _STATUSES.get(reply["status"], _FAILED)


def read_detail(reply: dict[str, Any]) -> str:
    detail = reply.get("detail")
    return "".join(filter(str.isprintable, detail[:300])) if type(detail) is str else ""


def read_info(info: Any) -> ServerInfo:
    if type(info) is not dict or type(info.get("limits")) is not dict:
        raise ValueError("the handshake has no info or no limits")
    info = {"first_draft_row": 0, "window_is_limit": False} | info
    checks = {
        **{name: type(info.get(name)) is str for name in _TEXTS},
        **{name: type(info.get(name)) is int and info[name] > 0 for name in _SIZES},
        "target": type(info.get("target")) in (str, type(None)),
        "target_layers": info.get("target_layers") is None
        or _all_within([info["target_layers"]], int, 1, inf),
        "first_draft_row": _all_within([info.get("first_draft_row")], int, 0, inf)
        and info["first_draft_row"] < 2,
        "window_is_limit": type(info.get("window_is_limit")) is bool,
        "tap_layers": _all_within(info.get("tap_layers"), int, 0, inf) and bool(info["tap_layers"]),
        "depths": _all_within(info.get("depths"), int, 1, inf),
        "idle_timeout": type(info.get("idle_timeout")) in (int, float) and info["idle_timeout"] > 0,
        "features": type(info.get("features")) is list
        and all(type(name) is str for name in info["features"]),
        "calibration": info.get("calibration") is None
        or _all_within(info["calibration"], float, _LEAST_CHANCE, 1e300),
        "calibration_biases": info.get("calibration_biases") is None
        or _all_within(info["calibration_biases"], float, -1e300, 1e300),
    }
    if wrong := [name for name, passed in checks.items() if not passed]:
        raise ValueError(f"the handshake has no valid {', '.join(wrong)}")
    values: dict[str, Any] = {name: info.get(name) for name in checks}
    values |= {name: tuple(value) for name, value in values.items() if type(value) is list}
    limits = Limits(**{field.name: info["limits"].get(field.name) for field in fields(Limits)})
    return ServerInfo(**values, limits=limits)


def read_draft(
    result: dict[str, Any], status: Status, counts: range, margins: bool, vocab_size: int
) -> Draft:
    ids, confidences = result.get("ids", ()), result.get("confidences", ())
    if not _all_within(ids, int, 0, vocab_size - 1) or len(ids) not in counts:
        raise ValueError("the ids are outside the vocabulary, or not as many as were asked for")
    if not _all_within(confidences, float, 0, 1) or len(confidences) != len(ids):
        raise ValueError("the confidences are not one probability for each id")
    if not margins:
        return Draft(status, ids, confidences, [])
    gaps = result.get("margins", ())
    if not _all_within(gaps, float, 0, 1e300) or len(gaps) != len(ids):
        raise ValueError("the margins are not one finite gap for each id")
    return Draft(status, ids, confidences, gaps)


def read_candidates(result: dict[str, Any], draft: Draft, vocab_size: int) -> None:
    """Adds them to `draft`. The target's distribution is exact only if these are what it was drawn from."""
    all_ids, all_chances = result.get("candidate_ids"), result.get("candidate_probabilities")
    if type(all_ids) is not list or type(all_chances) is not list:
        raise ValueError("sampled drafts came without their candidates")
    if not len(all_ids) == len(all_chances) == len(draft.ids):
        raise ValueError("the candidates are not one list for each draft")
    for drawn, ids, chances in zip(draft.ids, all_ids, all_chances, strict=True):
        if not _all_within(ids, int, 0, vocab_size - 1) or len(set(ids)) != len(ids) or drawn not in ids:
            raise ValueError("a draft's candidates are not distinct tokens that include it")
        is_aligned = _all_within(chances, float, _LEAST_CHANCE, 1) and len(chances) == len(ids)
        if not is_aligned or abs(sum(chances) - 1) > _SUM_TOLERANCE:
            raise ValueError("a draft's candidates do not have positive probabilities that sum to 1")
    draft.candidate_ids, draft.candidate_probabilities = all_ids, all_chances


def _all_within(values: Any, kind: Any, lowest: float, highest: float) -> bool:
    if type(values) is not list:
        return False
    for value in values:  # noqa: SIM110 (a generator doubles the cost, on every reply)
        if type(value) is not kind or not lowest <= value <= highest:
            return False
    return True

"""How a step or a message can end."""

from enum import StrEnum


class Status(StrEnum):
    """How a step ended. Only `OK` and `PARTIAL` come with drafts."""

    OK = "ok"
    PARTIAL = "partial"

    # The server's verdict on one entry.
    BAD_TAPS = "bad_taps"
    OUT_OF_RANGE = "out_of_range"
    UNKNOWN_REQUEST = "unknown_request"
    FULL = "full"
    UNSUPPORTED_DEPTH = "unsupported_depth"
    NON_FINITE = "non_finite"
    SHED = "shed"

    # The server's verdict on a whole message.
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    UNSUPPORTED_VERSION = "unsupported_version"
    UNSUPPORTED_OP = "unsupported_op"
    UNKNOWN_SESSION = "unknown_session"
    STALE = "stale"
    BUSY = "busy"
    FAILED = "failed"

    # The client's own; these never travel.
    TIMEOUT = "timeout"
    UNAVAILABLE = "unavailable"
    CATCHING_UP = "catching_up"
    WRONG_DRAFTER = "wrong_drafter"
    BAD_REPLY = "bad_reply"


OK, PARTIAL = Status.OK, Status.PARTIAL  # before Python 3.12, reading an enum's member runs Python code
_ENTRIES = "ok partial bad_taps out_of_range unknown_request full unsupported_depth non_finite shed failed"
_MESSAGES = "malformed too_large unsupported_version unsupported_op unknown_session stale busy failed"
ENTRY_STATUSES, MESSAGE_STATUSES = (tuple(map(Status, names.split())) for names in (_ENTRIES, _MESSAGES))

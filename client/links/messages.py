"""What a link remembers of a message that it has sent."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Message(Struct):
    """A message that awaits its reply, perhaps for longer than the call that sent it."""

    since: float  # when the wait began
    timeout: float  # inf if nobody waits for it
    entries: Sequence[Any] = ()
    releases: Sequence[str] = ()
    is_hello: bool = False
    piece_bytes: int = 0  # of a backlog or a prompt; 0 for ordinary steps
    is_heavy: bool = False  # more rows than an ordinary step, so lateness doesn't show a slow server
    is_late: bool = False
    own_seconds: float = 0.0  # after `since`, that the client took to send it
    reached_at: float = 0.0  # when those ahead of it had been answered
    is_handover: bool = False  # its entries are Handovers
    asks_to_share: bool = False
    drafts: int = 0  # the most that an entry may get

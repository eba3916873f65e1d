"""One shadowed request: the taps that the sidecar has yet to get, and the rounds that await their tokens."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...client import Step
from ...client.prefixes.trails import read_ids
from ..log.records import Reply, Rival, Unasked, shared_length
from ..log.schema import DROPPED, EndReason
from ..lookup import DEFAULT_DRAFTS, Lookup

_DROPPED = Unasked(DROPPED)

# Anchors that may wait for the sidecar. One more sheds them all: drafted positions then come in unbroken
# runs, which a replay of live speculation's jumps needs.
MAX_WAITING = 16


@dataclass(slots=True, eq=False)
class Round:
    position: int
    anchor: int
    reply: Reply | None = None  # None until it is known
    batch: int = 1  # the requests that shared its call


@dataclass(slots=True, eq=False)
class Piece:
    position: int
    stop: int
    taps: Any
    round: Round | None  # the one whose anchor is at `stop`
    text: dict[str, Any] | None = None  # its step's fields for the prefix cache

    @property
    def asks(self) -> bool:
        return self.round is not None and self.round.reply is None


class Backlog:
    def __init__(
        self, request_id: str, temperature: float, prompt: Sequence[int] | None, source: str
    ) -> None:
        self.request_id, self.temperature, self.source = request_id, temperature, source
        self._prompt, self._lookup = prompt, Lookup()
        self.pieces: deque[Piece] = deque()
        self.last_position = -1  # of the latest token
        self.end: EndReason | None = None
        self._rounds: deque[Round] = deque()
        self._unasked: deque[Round] = deque()
        self._scored_below = 0
        self._text: dict[str, Any] = {}

    def read_text(self, step: Step) -> dict[str, Any] | None:
        """Copies the tokens that the step adds, since the engine may change them before they are sent."""
        if step.tokens is None and not self._text:
            return None
        text = self._text or {"tokens": array("q"), "scope": step.scope, "media": dict(step.media or {})}
        position = int(step.position)
        if position < len(text["tokens"]):  # pieces that are waiting keep the old ones
            text = text | {"tokens": text["tokens"][:position]}
        self._text = text
        if step.tokens is None:
            return None
        stop = position + (0 if step.taps is None else len(step.taps))
        text["tokens"] += read_ids(step.tokens, len(text["tokens"]), stop)
        return text

    def add_token(self, position: int, token: int, reply: Reply | None = None) -> Round:
        """Opens the token's round. A position that comes again, as after a preemption, replaces the old."""
        while self._rounds and self._rounds[-1].position >= position:
            replaced = self._rounds.pop()
            replaced.reply = replaced.reply or _DROPPED
        added, self.last_position = Round(position, token, reply), position
        if position >= self._scored_below:
            self._rounds.append(added)
        return added

    def add_taps(self, piece: Piece, window: int) -> None:
        """Keeps the rows of every window that may yet be drafted from, and no others."""
        pieces = self.pieces
        if len(self._unasked) >= MAX_WAITING and piece.asks:
            self._shed()
        while pieces and pieces[-1].position >= piece.position and piece.stop > piece.position:
            self._discard(pieces.pop())
        pieces.append(piece)
        if piece.round and piece.asks:
            self._unasked.append(piece.round)
        while pieces[0].stop <= piece.stop - window - MAX_WAITING:
            self._discard(pieces.popleft())

    def give_up(self) -> None:
        """For a request that has ended, and so needs no window."""
        self._shed()
        self.pieces.clear()

    def take(self) -> list[Piece]:
        """The next unbroken rows, up to the first anchor that still wants drafts."""
        taken = [self.pieces.popleft()]
        while self.pieces and not taken[-1].asks and self.pieces[0].position == taken[-1].stop:
            taken.append(self.pieces.popleft())
        if (asked := taken[-1].round) and asked in self._unasked:
            self._unasked.remove(asked)
        return taken

    def settled(self) -> Iterator[tuple[Round, Reply, list[int]]]:
        """Removes the leading rounds whose fate is known. With each come its reply and the next tokens."""
        rounds = self._rounds
        while len(rounds) > 1 and (reply := rounds[0].reply) is not None:
            drafts = len(reply.ids) or (1 if self._prompt is None else DEFAULT_DRAFTS)
            if len(rounds) <= drafts and self.end is None:
                return
            first = rounds.popleft()
            self._scored_below = first.position + 1
            later = enumerate(islice(rounds, drafts), first.position + 1)
            yield (
                first,
                reply,
                [each.anchor for position, each in later if each.position == position],
            )

    def rival(self, settled: Round, reply: Reply, tokens: list[int]) -> Rival | None:
        """Takes each settled round in turn. None unless the text is known from its start."""
        lookup = self._lookup
        if self._prompt is None:
            return None
        if not lookup:
            lookup.extend(self._prompt)
        if len(lookup) != settled.position:
            return None
        lookup.extend([settled.anchor])
        count = len(reply.ids) or DEFAULT_DRAFTS
        copy = lookup.choose(_DROPPED, count).ids
        return Rival(
            lookup.choose(reply, count).source, min(len(copy), len(tokens)), shared_length(copy, tokens)
        )

    def _shed(self) -> None:
        for waiting in self._unasked:
            waiting.reply = waiting.reply or _DROPPED
        self._unasked.clear()

    def _discard(self, piece: Piece) -> None:
        if piece.round and piece.round in self._unasked:
            self._unasked.remove(piece.round)
            piece.round.reply = piece.round.reply or _DROPPED

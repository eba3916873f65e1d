"""Which of a shadow log's anchors live speculation would have drafted at, for every verify length at once."""

EVERY_LENGTH = -1
"""A set of verify lengths is a bit mask: bit k stands for verifying k drafts."""


class Replay:
    """One request's jumps. With a drafts accepted, verify length k goes on min(a, k) + 1 positions later."""

    __slots__ = ("_due", "_position")

    def __init__(self, first_position: int) -> None:
        self._due = {first_position: EVERY_LENGTH}
        self._position = first_position - 1

    def visit(self, position: int, accepted: int) -> int:
        """Takes the next known round, and returns the verify lengths that would have had it."""
        due = self._due
        lengths = due.pop(position, 0)
        if position != self._position + 1:
            # Those that jumped into the gap start again here.
            for missed in [each for each in due if each < position]:
                lengths |= due.pop(missed)
        self._position = position
        for length in range(accepted):
            if bit := lengths & 1 << length:
                due[position + length + 1] = due.get(position + length + 1, 0) | bit
        if longer := lengths >> accepted << accepted:
            due[position + accepted + 1] = due.get(position + accepted + 1, 0) | longer
        return lengths

    def overshoot(self, last_position: int) -> int:
        """The verify lengths whose last round ended the request on a draft, with no token of the target's."""
        return self._due.get(last_position + 1, 0)

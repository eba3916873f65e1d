"""Which prefixes a server has been sent, so that a request can be placed beside its own."""

from collections import OrderedDict

from ...protocol.messages import KEY_BYTES

_SPACING = 16  # rows for each key that is remembered
_MOST_KEYS = 1 << 16


def landmark(length: int) -> int:
    """The longest prefix of so many tokens, at least one, whose key would be remembered."""
    return length - (length - 1) % _SPACING


class Routes:
    """A guess, since the server evicts rows without a word. A wrong one costs only a miss.

    It outlasts a session, as the rows do: any lull ends one.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # least recently sent first

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def note(self, position: int, keys: bytes) -> None:
        """Takes an entry's position and keys."""
        for offset in range((-position % _SPACING + 1) * KEY_BYTES, len(keys), _SPACING * KEY_BYTES):
            self.touch(keys[offset : offset + KEY_BYTES])

    def touch(self, key: bytes) -> None:
        self._keys[key] = None
        self._keys.move_to_end(key)
        if len(self._keys) > _MOST_KEYS:
            self._keys.popitem(last=False)

    def correct(self, key: bytes, is_there: bool) -> None:
        """Takes the outcome of asking for a prefix."""
        if is_there:
            self.touch(key)
        else:
            self._keys.pop(key, None)

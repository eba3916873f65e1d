"""Turns a request's tokens into the keys that name its rows. Only the keys leave this process."""

import os
import secrets
from array import array
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from ...protocol.arguments import whole_number
from ...protocol.messages import KEY_BYTES
from ..links.link import Link
from ..steps import Step

_SECRET_VARIABLE = "DSPARK_CACHE_SECRET"
_LEAST_SECRET_BYTES = 16
_TOKEN_BYTES = 8
_STRIDE = 64  # tokens between saved states of the hash, and so the most that one key costs


class Trail:
    """A sequence of tokens. It only ever grows, so rows that are waiting can be given their keys later."""

    __slots__ = ("_states", "_tokens", "link")

    def __init__(self, states: list[blake2b], tokens: bytearray) -> None:
        self._states, self._tokens = states, tokens
        self.link: Link | None = None  # where its rows last went

    def __len__(self) -> int:
        return len(self._tokens) // _TOKEN_BYTES

    def key(self, length: int) -> bytes:
        """Of the first `length` tokens. It names the row at `length` - 1."""
        return self._state(length).digest()

    def keys(self, start: int, stop: int) -> bytes:
        """Of each length from `start` through `stop`, joined."""
        state, tokens = self._state(start), self._tokens
        keys = [state.digest()]
        for offset in range(start * _TOKEN_BYTES, stop * _TOKEN_BYTES, _TOKEN_BYTES):
            state.update(tokens[offset : offset + _TOKEN_BYTES])
            keys.append(state.digest())
        return b"".join(keys)

    def with_tokens(self, position: int, tokens: bytes) -> "Trail":
        """Itself, grown, unless it has other tokens from `position` on."""
        offset = position * _TOKEN_BYTES
        known = self._tokens[offset : offset + len(tokens)]
        if tokens.startswith(known):
            self._tokens += tokens[len(known) :]
            return self
        fork = Trail(self._states[: position // _STRIDE + 1], self._tokens[:offset] + tokens)
        fork.link = self.link
        return fork

    def _state(self, length: int) -> blake2b:
        states, tokens, size = self._states, self._tokens, _STRIDE * _TOKEN_BYTES
        while len(states) <= length // _STRIDE:
            state = states[-1].copy()
            state.update(tokens[(len(states) - 1) * size : len(states) * size])
            states.append(state)
        state = states[length // _STRIDE].copy()
        state.update(tokens[length // _STRIDE * size : length * _TOKEN_BYTES])
        return state


class TokenReader:
    """Follows one request's steps, and reads only the tokens that each adds."""

    __slots__ = ("_media", "_read", "_trail", "scope")

    def __init__(self, secret: bytes, step: Step) -> None:
        self.scope, self._media = step.scope, _read_media(step.media, secret)
        root = blake2b(blake2b(_as_bytes("scope", step.scope)).digest(), key=secret, digest_size=KEY_BYTES)
        self._trail = Trail([root], bytearray())
        self._read = range(0)  # from where the request opened, as far as its tokens are known

    def read(self, tokens: Any, position: int, stop: int) -> Trail | None:
        """The tokens through `stop` - 1, for a step that has any. Raises ValueError."""
        read = self._read
        if tokens is None:
            self._read = range(read.start, min(read.stop, position))
            return None
        follows = read.start < position <= read.stop
        first = position if follows else 0
        ids = read_ids(tokens, first, stop)
        for at, mark in self._media.items():
            if first <= at < stop:
                ids[at - first] ^= mark
        self._trail = self._trail.with_tokens(first, ids.tobytes())
        self._read = range(read.start if follows else position, stop)
        return self._trail


def read_secret(given: str | bytes | None) -> bytes:
    """The hash's key. Clients share rows exactly when theirs are equal."""
    name = "cache_secret"
    if given is None:
        name, given = _SECRET_VARIABLE, os.environ.get(_SECRET_VARIABLE) or secrets.token_bytes(32)
    if len(secret := _as_bytes(name, given)) < _LEAST_SECRET_BYTES:
        raise ValueError(f"{name} needs at least {_LEAST_SECRET_BYTES} bytes, since it guards others' rows")
    return blake2b(secret).digest()


def read_ids(tokens: Any, first: int, stop: int) -> "array[int]":
    """A copy of a caller's tokens at those positions. Raises ValueError."""
    try:
        part = tokens[first:stop]
        ids = array("q", part.tolist() if hasattr(part, "tolist") else list(part))
    except (TypeError, LookupError, OverflowError):
        raise ValueError("tokens must be a flat list, array or tensor of token ids") from None
    if len(ids) < stop - first:
        raise ValueError(f"tokens must run from position 0 through {stop - 1}, but there are {len(tokens)}")
    return ids


def _read_media(media: Any, secret: bytes) -> dict[int, int]:
    """For each item's position, the bits that tell it from other items with the same placeholder token."""
    if media is None:
        return {}
    if not isinstance(media, Mapping):
        raise ValueError(f"media must map positions to identifiers, not be a {type(media).__name__}")
    marks = {}
    for position, identifier in media.items():
        name = _as_bytes("a media item's identifier", identifier)
        digest = blake2b(name, key=secret, digest_size=_TOKEN_BYTES).digest()
        marks[whole_number("a media item's position", position, 0)] = int.from_bytes(digest, signed=True)
    return marks


def _as_bytes(name: str, value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise ValueError(f"{name} must be text or bytes, not {type(value).__name__}")
    return value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value

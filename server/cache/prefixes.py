"""Moves rows between the drafter's slots and the cache. It follows what the drafter has been given so far.

A slot's rows enter the cache late: when another request asks for them, before they leave the slot, or after
a step's replies have gone. So a decode step only notes its keys.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from ...protocol.messages import KEY_BYTES
from ...protocol.window import PAGE_ROWS
from .index import Index, Node

if TYPE_CHECKING:
    from torch import Tensor

    from ...drafter import Page, Pages

_MOST_UNKEPT_ROWS = 256  # so that a release, which keeps the rest, is quick


class _Tail(Struct, eq=False):
    """A slot's newest keys: of the first `start` tokens, and of each length from there on."""

    start: int
    keys: bytearray
    kept: int  # the rows below this have been offered to the cache
    nodes: list[Node] = []  # of its earlier rows

    @property
    def stop(self) -> int:
        return self.start + len(self.keys) // KEY_BYTES - 1

    def key(self, length: int) -> bytes:
        offset = (length - self.start) * KEY_BYTES
        return bytes(self.keys[offset : offset + KEY_BYTES]) if offset >= 0 else b""


class PrefixCache:
    def __init__(self, pages: "Pages", window: int) -> None:
        self.pages, self.index = pages, Index(pages)
        self.is_used = False  # once an entry has had keys
        self.keepable = min(pages.keepable, window)  # the longest write whose rows a slot still has after it
        self.hits = self.misses = self.restored_rows = self.stored_rows = 0
        self._window = window
        self._tails: dict[int, _Tail] = {}  # by slot
        self._due: set[int] = set()
        pages.reclaim = self.index.evict

    def before_write(self, slot: int, position: int, stop: int, keys: bytes | None) -> None:
        """Keeps the rows that this write would push out of reach. Without keys, it ends the slot's run."""
        if tail := self._tails.get(slot):
            if keys is None or tail.key(position) != keys[:KEY_BYTES]:
                self.close(slot)
            elif stop - tail.start > self.keepable:
                self._keep(slot, tail, position)

    def after_write(self, slot: int, position: int, keys: bytes) -> None:
        tail = self._tails.get(slot)
        if tail is None:
            tail = self._tails[slot] = _Tail(position, bytearray(), position)
        tail.keys[(position - tail.start) * KEY_BYTES :] = keys
        tail.kept = min(tail.kept, position)
        if tail.stop - tail.kept >= min(self.keepable // 2, _MOST_UNKEPT_ROWS):
            self._due.add(slot)

    def keep_due(self) -> None:
        """For a moment when no reply is waiting."""
        while self._due:
            if tail := self._tails.get(slot := self._due.pop()):
                self._keep(slot, tail, _page_start(tail.stop))

    def close(self, slot: int) -> None:
        """The slot is about to lose its rows."""
        if tail := self._tails.get(slot):
            self._keep(slot, tail, tail.stop)
            self.forget(slot)

    def forget(self, slot: int) -> None:
        """Its newest rows are in doubt."""
        if tail := self._tails.pop(slot, None):
            self.index.let_go(tail.nodes)

    def insert(self, slot: int, position: int, taps: "Tensor", keys: bytes) -> None:
        """A write of more than `keepable` rows."""
        self.before_write(slot, position, position + len(taps), keys)
        pages = self.pages.insert(slot, position, taps)
        self.after_write(slot, position, keys)
        tail = self._tails[slot]
        self._adopt(tail, pages, tail.stop)

    def store(self, position: int, taps: "Tensor", keys: bytes) -> None:
        """Rows of no slot."""
        pages = self.pages.write(position, taps)
        self.stored_rows += sum(len(page.held) for page in pages)
        self._add(_Tail(position, bytearray(keys), position), pages[::-1])

    def restore(self, slot: int, position: int, key: bytes) -> range:
        """Gives the slot the rows before `position`, and returns them. After a miss it must be reset."""
        self.close(slot)
        self._keep_live(key, position)
        self._walk(key, position, mends=True)  # which can evict what it has passed
        nodes = self._walk(key, position, mends=False)[::-1]
        if not nodes:
            self.misses += 1
            return range(0)
        held = self.pages.restore(slot, [node.page for node in nodes], position)
        last = nodes[-1]
        keys = bytearray().join(last.keys[: position - last.start + 1])
        self._tails[slot] = _Tail(last.start, keys, position, nodes)
        self.index.hold(nodes)
        self.hits += 1
        self.restored_rows += len(held)
        return held

    def _walk(self, key: bytes, length: int, mends: bool) -> list[Node]:
        """The window's pages, newest first. `mends` fills gaps from live slots, and joins pages' parts."""
        nodes, oldest, find = [], max(0, length - self._window), self.index.find
        while length > oldest:
            node = find(key, length)
            if node is None and mends and self._keep_live(key, length):
                node = find(key, length)
            while mends and node and node.start > oldest and node.start % PAGE_ROWS:
                node = self._join(node)
            if node is None:
                break
            nodes.append(node)
            key, length = node.keys[0], node.start
            if length % PAGE_ROWS:
                break
        return nodes

    def _join(self, newer: Node) -> Node | None:
        """A page that has the rows before these too."""
        key, start, keys = newer.keys[0], newer.start, newer.keys
        if not self.index.find(key, start):
            self._keep_live(key, start)
        if not newer.keys or not (older := self.index.find(key, start)):
            return None
        keys = older.keys[: start - older.start] + keys
        page = self.pages.join(older.page, newer.page)
        return self.index.add(page, keys) if page else None

    def _keep_live(self, key: bytes, length: int) -> bool:
        """Keeps the rows of a slot that has this one, if there is such a slot."""
        for slot, tail in self._tails.items():
            if tail.kept < length and tail.key(length) == key:
                self._keep(slot, tail, tail.stop)
                return True
        return False

    def _keep(self, slot: int, tail: _Tail, stop: int) -> None:
        if stop > tail.kept:
            self._adopt(tail, self.pages.keep(slot, max(tail.start, _page_start(tail.kept)), stop), stop)

    def _adopt(self, tail: _Tail, pages: "list[Page]", stop: int) -> None:
        nodes = [node for node in self._add(tail, pages) if node.keys]
        self.index.hold(nodes)
        tail.nodes += nodes
        tail.kept, start = stop, max(tail.start, _page_start(stop))
        del tail.keys[: (start - tail.start) * KEY_BYTES]
        tail.start = start

    def _add(self, tail: _Tail, pages: "Iterable[Page]") -> list[Node]:
        nodes = []
        for page in pages:
            held = page.held
            if held.start < tail.start:  # it begins with rows that have no keys
                self.pages.release([page])
            else:
                nodes.append(self.index.add(page, list(map(tail.key, range(held.start, held.stop + 1)))))
        return nodes


def _page_start(position: int) -> int:
    return position - position % PAGE_ROWS

"""The cached pages, by the key of each of their rows, and the order in which they are evicted."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from ...drafter import Page, Pages

_MOST_PAGES = 1 << 16  # a million rows, whose keys take about 150 MB of the host's memory


class Node(Struct, eq=False):
    """A cached page. `keys[i]` is of the first `start` + i tokens, so `keys[0]` leads to the rows before."""

    page: "Page"
    start: int
    keys: list[bytes]  # empty once it has left the cache
    names: int = 0  # keys that still lead here
    users: int = 0  # live requests that have its rows

    def has(self, key: bytes, length: int) -> bool:
        return 0 < length - self.start < len(self.keys) and self.keys[length - self.start] == key


class Index:
    """Of rows with one key the newest wins, so those of a target's old weights give way to the new."""

    def __init__(self, pages: "Pages") -> None:
        self.evicted = 0
        self._pages = pages
        self._by_key: dict[bytes, Node] = {}
        self._unused: OrderedDict[Node, None] = OrderedDict()  # least recently used first
        self._used: OrderedDict[Node, None] = OrderedDict()

    @property
    def size(self) -> int:
        return len(self._unused) + len(self._used)

    def find(self, key: bytes, length: int) -> Node | None:
        node = self._by_key.get(key)
        return node if node and node.has(key, length) else None

    def add(self, page: "Page", keys: list[bytes]) -> Node:
        """It takes over the reference."""
        if self.size >= _MOST_PAGES:
            self.evict()
        node, by_key = Node(page, page.held.start, keys), self._by_key
        for key in set(keys[1:]):
            older, by_key[key] = by_key.get(key), node
            node.names += 1
            if older:
                older.names -= 1
                if not older.names:
                    self._drop(older)
        self._unused[node] = None
        return node

    def hold(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.keys:
                node.users += 1
                self._unused.pop(node, None)
                self._used[node] = None

    def let_go(self, nodes: list[Node]) -> None:
        """Takes them oldest row first. The later ones will go sooner, being of no use without the earlier."""
        for node in reversed(nodes):
            node.users -= 1
            if node.keys and not node.users:
                del self._used[node]
                self._unused[node] = None

    def evict(self) -> bool:
        """Gives up one page, if it has any."""
        if not self.size:
            return False
        self._drop(next(iter(self._unused)) if self._unused else next(reversed(self._used)))
        self.evicted += 1
        return True

    def _drop(self, node: Node) -> None:
        for key in node.keys[1:] if node.names else ():
            if self._by_key.get(key) is node:
                del self._by_key[key]
        del (self._used if node.users else self._unused)[node]
        node.keys = []
        self._pages.release([node.page])

"""Which of the pool's pages are in use, and by how many."""

from collections.abc import Callable, Iterable


class Pool:
    """Freed pages are reused before fresh ones, so a CPU touches no more than were ever in use at once."""

    def __init__(self, first: int, stop: int) -> None:
        self.total = stop - first
        self.reclaim: Callable[[], bool] | None = None
        self._stop, self._users = stop, [0] * first
        self._freed: list[int] = []

    @property
    def touched(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self._stop - self.touched + len(self._freed)

    def make_room(self, count: int) -> bool:
        """Whether so many pages are free, once `reclaim` has given back what that takes."""
        while self.free < count:
            if self.reclaim is None or not self.reclaim():
                return False
        return True

    def take(self) -> int:
        assert self.free
        if self._freed:
            self._users[page := self._freed.pop()] = 1
            return page
        self._users.append(1)
        return self.touched - 1

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._freed.append(page)

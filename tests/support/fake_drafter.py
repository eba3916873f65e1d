"""A drafter whose drafts are a hash of its window, so that any wrong, missing or stale row shows."""

import hashlib
import sys
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import torch

from dspark.client import Step
from dspark.protocol.window import PAGE_ROWS

WIDTH = 8
WINDOW = 16
VOCAB = 1000
BLOCK = 5
DRAFTED = ("ok", "partial")
PROGRAM = (sys.executable, "-P", __file__)  # `dspark`, but its `serve` runs this drafter


def random_taps(rows, seed=0, width=WIDTH):
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def taps_of(tokens, salt="", width=WIDTH):
    """Rows as a target gives them: each depends on the tokens up to its own, and on nothing else."""
    digest, rows = hashlib.blake2b(salt.encode(), digest_size=width), []
    for token in tokens:
        digest.update(int(token).to_bytes(8, "little"))
        rows.append(digest.digest())
    return np.frombuffer(b"".join(rows), np.int8).reshape(-1, width).astype(np.float32)


def ids_from(taps, anchor, window=WINDOW):
    """The drafts after a whole sequence's rows, of which the last `window` are seen."""
    rows = {at: taps[at] for at in range(max(0, len(taps) - window), len(taps))}
    return hashed_draft(rows, anchor, len(taps) - 1)[0]


def hashed_draft(rows, anchor, last_position, depth=BLOCK, vocab=VOCAB):
    """Ids, confidences and margins for a context of {position: fp32 row}."""
    digest = hashlib.blake2b(f"{anchor} {last_position} {depth}".encode())
    for position in sorted(rows):
        digest.update(position.to_bytes(8, "little") + rows[position].tobytes())
    words = np.frombuffer(digest.digest(), "<u2")[:depth].tolist()
    return [word % vocab for word in words], [word / 65536 for word in words], [word / 64 for word in words]


class WindowModel:
    """The rules of a window, written the obvious way: a dict from position to row."""

    def __init__(self, window=WINDOW):
        self.window = window
        self.rows = {}

    def write(self, position, taps):
        follows = position - 1 in self.rows
        self.rows = {at: row for at, row in self.rows.items() if follows and at < position}
        self.rows.update(enumerate(np.array(taps, np.float32), position))
        self.rows = {at: row for at, row in self.rows.items() if at >= position + len(taps) - self.window}

    def expect(self, position, taps, anchor, depth=BLOCK):
        """Applies a step, and returns the status and the ids that it should get."""
        self.write(position, taps)
        stop = position + len(taps)
        if anchor is None:
            return "ok", []
        status = "ok" if len(self.rows) == min(self.window, stop) else "partial"
        return status, hashed_draft(self.rows, anchor, stop - 1, depth)[0]


class Sequence:
    """One request as an engine drives it, beside the model of its window."""

    def __init__(self, name, *, width=WIDTH, window=WINDOW, seed=0):
        self.name, self.position, self.model = name, 0, WindowModel(window)
        self._width, self._random = width, np.random.default_rng([seed, *name.encode("utf-8", "replace")])

    def next(self, rows=2, *, position=None, anchor=7):
        """The next step. `expected` becomes the status and the ids that it should get."""
        position = self.position if position is None else position
        taps = self._random.standard_normal((rows, self._width), np.float32)
        self.position, self.expected = position + rows, self.model.expect(position, taps, anchor)
        return Step(self.name, taps, position, anchor)

    def step(self, client, rows=2, **options):
        """Steps through a client. Any drafts must be right; returns the status."""
        [draft] = client.step([self.next(rows)], **options)
        assert (draft.status, draft.ids) == self.expected or (draft.status not in DRAFTED and not draft.ids)
        return draft.status


def sequences(count, **sizes):
    return [Sequence(str(number), **sizes) for number in range(count)]


@dataclass
class Output:
    ids: np.ndarray
    confidences: np.ndarray
    margins: np.ndarray
    candidate_ids: np.ndarray | None = None
    candidate_probabilities: np.ndarray | None = None

    def cpu(self):
        return self


@dataclass(eq=False)
class FakePage:
    held: range
    rows: dict


class FakePages:
    """The drafter's pool, as for a ring: only the cache takes pages. Using a released one fails."""

    page_bytes, rows_cut, reclaim = 1, 0, None

    def __init__(self, drafter, total, keepable):
        self.total, self.keepable = total, keepable
        self._drafter, self._taken = drafter, set()

    @property
    def free(self):
        return self.total - len(self._taken)

    def keep(self, slot, start, stop):
        rows = self._drafter._windows[slot].rows
        return self._pages({at: rows[at] for at in sorted(rows)[-self.keepable :] if start <= at < stop})

    def insert(self, slot, position, taps):
        self._drafter.insert([slot] * len(taps), list(range(position, position + len(taps))), taps)
        return self.write(position, taps)

    def write(self, position, taps):
        return self._pages(dict(enumerate(taps.float().numpy().copy(), position)))

    def join(self, older, newer):
        assert {older, newer} <= self._taken
        assert older.held.start <= newer.held.start <= older.held.stop
        [page] = self._pages(older.rows | newer.rows) or [None]
        return page

    def restore(self, slot, pages, stop):
        assert set(pages) <= self._taken
        assert len({page.held.start // PAGE_ROWS for page in pages}) == len(pages)
        window, start = self._drafter._windows[slot], stop
        rows = {at: row for page in pages for at, row in page.rows.items()}
        while start - 1 in rows and stop - start < window.window:
            start -= 1
        window.rows = {at: rows[at] for at in range(start, stop)}
        return range(start, stop)

    def release(self, pages):
        for page in pages:
            self._taken.remove(page)

    def _pages(self, rows):
        pages = []
        for _, group in groupby(sorted(rows), lambda at: at // PAGE_ROWS):
            while not self.free:
                if not self.reclaim():
                    return pages
            part = {at: rows[at] for at in group}
            pages.append(FakePage(range(min(part), max(part) + 1), part))
            self._taken.add(pages[-1])
        return pages


class FakeDrafter:
    """`before_draft` is called with each batch's slots: a test can record them, wait or raise there.

    `shift` is added to every id, as other weights would change them. Other keywords go into `info`.
    """

    def __init__(
        self,
        *,
        slots=4,
        identity="f00d",
        width=WIDTH,
        window=WINDOW,
        max_model_len=1 << 20,
        shift=0,
        pages=256,
        keepable=None,
        **info,
    ):
        self.info = SimpleNamespace(
            family="fake",
            identity=identity,
            fingerprint=None,
            target=None,
            hidden_size=width // 2,
            vocab_size=VOCAB,
            tap_layers=(1, 2),
            target_layers=2,
            block_size=BLOCK,
            first_draft_row=0,
            window=window,
            window_is_limit=False,
            max_model_len=max_model_len,
            slots=slots,
            device="cpu",
            dtype="float32",
            kv_format="none",
            backend="hash",
        )
        vars(self.info).update(info)
        self.depths = (self.info.block_size - 1, self.info.block_size)
        self.before_draft = self.before_insert = lambda _: None
        self._shift = shift
        self.nan_anchor = None  # drafts after this anchor come out as not finite
        self.rows_inserted = 0
        self.cut_slots = set()
        self.pages = FakePages(self, pages, keepable or window)
        self._windows = [WindowModel(window) for _ in range(slots)]

    def reset_slots(self, slots):
        for slot in slots:
            self._windows[slot].rows = {}

    def insert(self, slots, positions, taps):
        rows = (torch.cat(taps) if isinstance(taps, list) else taps).float().numpy()
        assert len(set(zip(slots, positions, strict=True))) == len(rows), "a cell is written twice"
        assert np.isfinite(rows).all()
        assert 0 <= min(positions) <= max(positions) < self.info.max_model_len
        self.before_insert(len(rows))
        self.rows_inserted += len(rows)
        for slot in set(slots):
            mine = [index for index, owner in enumerate(slots) if owner == slot]
            assert [positions[index] - positions[mine[0]] for index in mine] == list(range(len(mine)))
            self._windows[slot].write(positions[mine[0]], rows[mine])

    def draft(self, slots, anchors, last_positions, depth=None, n_out=None, sampling=None):
        assert len(set(slots)) == len(slots), "a replay takes one step per request"
        assert depth in self.depths
        assert all(0 <= anchor < VOCAB for anchor in anchors)
        assert -1 <= min(last_positions) <= max(last_positions) < self.info.max_model_len - 1
        self.before_draft(slots)
        drafts = []
        for slot, anchor, last in zip(slots, anchors, last_positions, strict=True):
            rows = self._windows[slot].rows
            context = {at: row for at, row in rows.items() if last in rows and at <= last}
            drafts.append(hashed_draft(context, anchor, last, depth))
        output = Output(*(np.array(column)[:, :n_out] for column in zip(*drafts, strict=True)))
        output.ids = (output.ids + self._shift) % VOCAB
        output.margins[[anchor == self.nan_anchor for anchor in anchors]] = np.nan
        if sampling:
            output.candidate_ids = np.stack([output.ids, output.ids ^ 1], -1)
            output.candidate_probabilities = np.full(output.candidate_ids.shape, 0.5)
        return output

    def step(
        self,
        slots,
        anchors,
        last_positions,
        *,
        tap_slots,
        tap_positions,
        taps,
        depth=None,
        n_out=None,
        sampling=None,
    ):
        self.insert(tap_slots, tap_positions, taps)
        return self.draft(slots, anchors, last_positions, depth, n_out, sampling)


def _load_for_serving(settings):
    """The checkpoint's name is the row width, or `faulty` for a drafter whose device fails."""
    if settings.checkpoint != "faulty":
        return FakeDrafter(slots=settings.loading["slots"], width=int(settings.checkpoint))
    drafter = FakeDrafter()
    drafter.before_draft = lambda slots: 1 / 0
    return drafter


if __name__ in ("__main__", "__mp_main__"):  # the latter in a replica's process
    from dspark.server.process import replica
    from dspark.tools import cli

    replica._load = _load_for_serving
    if __name__ == "__main__":
        cli.main()

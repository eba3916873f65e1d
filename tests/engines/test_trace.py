import errno
import os
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspark.engines import Trace
from dspark.engines.trace import format, writer
from dspark.engines.trace.reader import TraceReader

INFO = SimpleNamespace(tap_layers=(5, 2), hidden_size=4, vocab_size=1000, tap_width=8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "trace"


def taps_of(tokens, start, stop):
    """Each row depends on every token up to its own, as a target's does."""
    return (np.cumsum(tokens)[start:stop, None] + np.arange(8)).astype(np.float32)


def steps(trace, name, tokens, prompt=3, hit=0, **labels):
    trace.begin(name, tokens[:prompt], **labels)
    trace.add(name, INFO, hit, taps_of(tokens, hit, prompt), tokens[prompt : prompt + 1])
    for at in range(prompt, len(tokens) - 1, 2):
        yield
        added = tokens[at + 1 : at + 3]
        trace.add(name, INFO, at, taps_of(tokens, at, at + len(added)), added)
    trace.finish(name)


def record(path, *texts, target="t", **options):
    with Trace(path, **options) as trace:
        trace.start("test", target)
        for tokens in texts:
            list(steps(trace, "r", tokens))
    return trace


def read(path):
    """Each text's tokens and first row, once its rows have been found true."""
    with TraceReader(path) as trace:
        found = []
        for text in trace.texts():
            start, stop = text.start, len(text.tokens) - 1
            rows = trace.rows(text, start, stop, trace.columns([5, 2], 4, 1000)).view(np.float32)
            assert np.array_equal(rows, taps_of(text.tokens, start, stop))
            found.append((text.tokens.tolist(), start))
        return found


ONE, TWO = list(range(10)), list(range(20, 27))


@pytest.mark.parametrize("wait", [False, True])
def test_interleaved_requests_come_back_whole_in_a_private_file(path, wait):
    with Trace(path, wait=wait) as trace:
        running = [steps(trace, "a", ONE), steps(trace, "b", TWO)]
        while running:
            running = [each for each in running if next(each, "ended") is None]
    assert read(path) == [(TWO, 0), (ONE, 0)]
    assert path.stat().st_mode & 0o777 == 0o600


def test_bfloat16_rows_are_copied_at_once_and_any_of_their_layers_can_be_read(path):
    taps = torch.randn(4, 8).bfloat16()
    expected = taps[:, 4:].view(torch.uint16).numpy().copy()
    with Trace(path) as trace:
        trace.begin("r", [1, 2, 3])
        trace.add("r", INFO, 0, taps, [4, 5])
        taps.zero_()
    with TraceReader(path) as trace:
        [text] = trace.texts()
        assert np.array_equal(trace.rows(text, 0, 4, trace.columns([2], 4, 1000)), expected)
        with pytest.raises(ValueError, match=r"taps layers \[2, 3\], and .* holds \[5, 2\]"):
            trace.columns([2, 3], 4, 1000)
        with pytest.raises(ValueError, match="hidden size of 8"):
            trace.columns([2], 8, 1000)


def test_a_prefix_hit_gets_its_rows_only_from_the_same_tokens_in_the_same_scope(path):
    other = [0, 1, 99, *ONE[3:]]
    with Trace(path) as trace:
        list(steps(trace, "first", ONE, scope="s"))
        list(steps(trace, "stranger", ONE, 6, hit=4, scope="another"))
        list(steps(trace, "unlike", other, 6, hit=4, scope="s"))
        list(steps(trace, "next turn", [*ONE, 7, 7, 7, 7], 11, hit=8, scope="s"))
    assert [start for _, start in read(path)] == [0, 4, 4, 0]


def test_a_text_ends_where_a_pass_went_unrecorded(path):
    with Trace(path) as trace:
        trace.begin("r", ONE[:3])
        trace.add("r", INFO, 0, taps_of(ONE, 0, 4), ONE[3:5])
        trace.add("r", INFO, 6, taps_of(ONE, 6, 7), ONE[7:8])
    assert read(path) == [(ONE[:5], 0)]


def test_a_trace_cut_at_any_byte_is_read_that_far_and_can_be_added_to(path):
    record(path, ONE)
    whole, lengths = path.read_bytes(), set()
    for size in range(len(format.MAGIC), len(whole), 7):
        path.write_bytes(whole[:size])
        record(path, TWO, wait=True)
        *cut, last = read(path)
        assert last == (TWO, 0)
        assert all(tokens == ONE[: len(tokens)] for tokens, _ in cut)
        lengths.update(len(tokens) for tokens, _ in cut)
    assert lengths == {6, 8, 10}


def test_damage_is_named_and_nothing_is_cut_off_for_it(path):
    record(path, ONE, TWO)
    data = bytearray(path.read_bytes())
    data[data.rindex(b"begin") + 9] ^= 1
    path.write_bytes(data)
    with TraceReader(path) as trace:
        assert [text.tokens.tolist() for text in trace.texts()] == [ONE]
        assert 0 < trace.damaged_at < len(data)
    with pytest.raises(ValueError, match="damaged at byte"):
        Trace(path)
    assert path.read_bytes() == data


def test_other_files_are_left_alone(path, tmp_path, monkeypatch):
    (notes := tmp_path / "notes").write_text("mine")
    for opening in (Trace, TraceReader):
        with pytest.raises(ValueError, match="not a trace"):
            opening(notes)
        with pytest.raises(ValueError, match=r"folder|not a regular file"):
            opening(tmp_path)
    assert notes.read_text() == "mine"
    record(path, ONE)
    with Trace(path), pytest.raises(ValueError, match="another engine is recording"):
        Trace(path)
    with pytest.raises(ValueError, match="holds float32 taps of t"):
        record(path, TWO, target="another")
    monkeypatch.setattr(INFO, "tap_layers", (1, 2))
    assert "these are float32 taps of t at [1, 2]" in record(path, TWO).error
    assert read(path) == [(ONE, 0)]
    monkeypatch.setattr(format, "VERSION", 0)
    with pytest.raises(ValueError, match="its version is 1"):
        TraceReader(path)


def test_recording_ends_at_the_limit_across_runs(path, caplog):
    long = [1] * 8000
    assert not record(path, long, max_mib=1).is_full
    assert record(path, long, long, max_mib=1).is_full
    assert 0.99 < path.stat().st_size / 2**20 <= 1
    assert read(path)[0] == (long, 0)
    assert caplog.text.count("recording has ended") == 1


def test_a_full_disk_ends_the_trace_and_nothing_else(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Trace(path, wait=True) as trace, monkeypatch.context() as patch:
        list(steps(trace, "a", ONE))
        patch.setattr(writer.os, "write", full)
        list(steps(trace, "b", TWO))
    assert "No space left" in trace.error
    assert read(path) == [(ONE, 0)]


def test_a_frozen_disk_cuts_requests_short_and_holds_nobody_up(path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_WAITING", 400)
    with Trace(path) as trace:
        thaw = threading.Event()
        trace._disk.submit(thaw.wait)
        list(steps(trace, "a", list(range(100))))
        thaw.set()
    [(tokens, _)] = read(path)
    assert (trace.cut_requests, tokens) == (1, ONE[:6])


def test_ten_times_the_requests_are_read_in_the_same_memory(tmp_path):
    peaks = []
    for count in (30, 300):
        record(path := tmp_path / str(count), *[ONE] * count)
        with TraceReader(path) as trace:
            tracemalloc.start()
            assert sum(1 for _ in trace.texts()) == count
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]

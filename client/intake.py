"""Checks a caller's steps and copies their taps."""

from collections.abc import Iterator
from typing import Any

from ..protocol.arguments import DraftSampling, whole_number
from .jobs import Call, Job
from .steps import Step
from .taps import CHUNK_BYTES, Rows, tap_format, tap_shape, view_rows


def read_step(step: Step, call: Call, index: int, width: int | None, window: int) -> Job:
    """Raises ValueError for a caller's mistake. The job has no rows yet. No `width` means no handshake."""
    if not isinstance(step, Step):
        raise ValueError(f"expected a Step, not {type(step).__name__}")
    if not isinstance(step.request_id, str):
        raise ValueError(f"a request id must be a string, not {step.request_id!r}")
    position, anchor, sampling = step.position, step.anchor, step.sampling
    if type(position) is not int or position < 0:
        position = whole_number("position", position, 0)
    (rows, found_width), format = tap_shape(step.taps), tap_format(step.taps)
    if found_width != width and width is not None:
        raise ValueError(f"taps are {found_width} wide, but the drafter takes rows of {width}")
    if type(anchor) is not int and anchor is not None:
        anchor = whole_number("anchor", anchor)
    if sampling is not None and not isinstance(sampling, DraftSampling):
        raise ValueError(f"sampling must be a DraftSampling or None, not {sampling!r}")
    job = Job(call, index, position, position + rows, found_width, format, anchor, sampling)
    if rows > window and width is not None:
        job.position, job.is_cut, rows = job.stop - window, True, window
    job.nbytes = rows * found_width * format.itemsize
    return job


def borrow_taps(job: Job, taps: Any, borrowed: list[Rows]) -> None:
    """Gives the job its rows. The caller must `own` what this adds to `borrowed`.

    A tensor is cut first, so that only the rows that are wanted leave its device.
    """
    if job.nbytes > CHUNK_BYTES:
        for _ in copy_in_chunks(job, taps):
            pass
    elif rows := job.stop - job.position:
        chunk = view_rows(taps[-rows:] if job.is_cut else taps, job.position, job.format)
        job.chunks, job.is_finite = (chunk,), job.format.all_finite(chunk.bits)
        borrowed.append(chunk)


def copy_in_chunks(job: Job, taps: Any) -> Iterator[None]:
    """Yields after each, so that the caller can attend to other steps."""
    chunks = job.chunks = []
    for chunk in chunks_of(job, taps, range(job.position, job.stop)):
        chunks.append(chunk)
        if not job.format.all_finite(chunk.bits):
            job.is_finite = False
            return
        yield


def chunks_of(job: Job, taps: Any, positions: range) -> Iterator[Rows]:
    """Copies of some rows of the job's step."""
    rows, first = max(1, CHUNK_BYTES // (job.width * job.format.itemsize)), job.stop - len(taps)
    for start in positions[::rows]:
        chunk = view_rows(taps[start - first : min(start + rows, positions.stop) - first], start, job.format)
        chunk.own()
        yield chunk

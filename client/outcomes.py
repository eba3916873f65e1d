"""How a step ends: by what its result says, or by why none came."""

from collections.abc import Sequence

from ..protocol.messages import Result
from ..protocol.statuses import OK, PARTIAL, Status
from .jobs import Job, SentEntry
from .links.link import Link
from .links.messages import Message
from .placement import can_take
from .replies import read_candidates, read_detail, read_draft, read_status
from .steps import Draft

ON_ITS_WAY = "a window is still on its way to the server"
_FULL, _SHED = Status.FULL, Status.SHED


def read_result(
    link: Link, message: Message, sent: SentEntry, result: Result, is_awaited: bool, now: float
) -> Draft | None:
    """Takes the acknowledgement even from a late reply, whose drafts are of no use. None: carry on."""
    request, job, history = sent.request, sent.job, sent.request.history
    status, held = OK if result.status == "ok" else read_status(result.status), result.held
    has_succeeded = status is OK or status is PARTIAL
    request.lacks_slot = held is None and status is _FULL
    if held is None:
        if has_succeeded:
            raise ValueError("the result does not say what the window holds")
        history.start_anew()
        if status is _FULL:
            job.full_links += (link,)
            link.pace.note_full(now)
        is_final = status not in (_FULL, Status.UNKNOWN_REQUEST)
        return Draft(status, detail=read_detail(result.detail)) if is_final else None
    is_answer = sent.completes_job and is_awaited
    if (below := sent.restores_below) and link.info:
        link.routes.correct(sent.landmark, is_hit := 0 <= held[0] < below)
        if is_hit:
            history.borrows_until = below + link.info.window
            request.restored = max(0, below - max(held[0], history.held.stop - link.info.window))
    # Until the last piece is in, and after a late reply, only the window's end is known.
    has_start = held[0] == history.held.start or (history.borrows_until and held[0] < history.held.start)
    if held[1] != sent.stop or (is_answer and not has_start):
        raise ValueError("the server's window is not the one that was sent")
    history.confirmed = sent.stop
    if status is _SHED and not (message.piece_bytes and len(message.entries) == 1):  # one window is no load
        link.note_load(now)
    if not is_answer:
        return None
    if status is _SHED and job.is_behind:
        return Draft(Status.CATCHING_UP, detail="its window arrived too late to draft from")
    if not has_succeeded or job.anchor is None:
        return Draft(status, detail=read_detail(result.detail))
    call, info, most = job.call, link.info, message.drafts
    assert info
    draft = read_draft(result, status, most if call.n_out else 1, most, call.margins, info.vocab_size)
    if job.sampling and link.can_sample:
        read_candidates(result, draft, info.vocab_size)
    draft.source, request.drafted_at, call.has_drafts = info, now, True
    return draft


def explain_absence(job: Job, links: Sequence[Link]) -> Draft:
    """Why no replica can take the job."""
    if any(not link.is_draining for link in job.full_links):
        return Draft(_FULL, detail="no slot is free")
    answering = [link for link in links if link.session]
    if any(link not in job.full_links and not can_take(link, job) for link in answering):
        return Draft(Status.OUT_OF_RANGE, detail="it is past the length limit of the replicas that answer")
    for link in links:
        if link.refusal and not link.breaker.is_open:
            return Draft(link.refusal[0], detail=link.refusal[1])
    if any(link.is_draining and not link.breaker.is_open for link in answering):
        return Draft(Status.UNAVAILABLE, detail="the replicas that answer are draining")
    detail = "no server is answering in time" if links else "the pool's name has no address"
    return Draft(Status.UNAVAILABLE, detail=detail)


def explain_lateness(job: Job, link: Link | None, now: float) -> Draft:
    if link and not link.breaker.is_open and link.session:
        is_moving = link.heard_at > job.call.started or any(sent.is_heavy for sent in link.in_flight.values())
        if (is_moving or now < job.call.deadline) and not job.is_asked:
            return Draft(Status.CATCHING_UP, detail=ON_ITS_WAY)
        if now < link.pace.loaded_until:
            return Draft(_SHED, detail="the server is shedding load, and its answer came too late")
    return Draft(Status.TIMEOUT, detail=f"no answer in {job.call.timeout:g} s")

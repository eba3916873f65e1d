"""Builds a generator whose draft model is a sidecar."""

import atexit
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from ...client import Client
from ...protocol.arguments import whole_number
from ...protocol.endpoints import DEFAULT_ENDPOINT
from ..fit import served_drafts
from ..log.records import RunRecords
from ..log.schema import MAX_DRAFTS
from ..lookup import DEFAULT_DRAFTS
from ..metrics import serve_metrics
from ..shadow.scoring import Shadow
from .asking import Asker
from .interface import check_interface
from .options import Options
from .shadowing import Shadower
from .stand_ins import DraftCache, DraftModel
from .taps import check_fit

logger = logging.getLogger("dspark.engines")

_Generator = TypeVar("_Generator")
_ENGINE = "exllamav3"
_RIVALS = ("draft_model", "draft_cache", "ngram_match_min", "sparse_draft_head")


def with_sidecar(
    kind: Callable[..., _Generator],
    model: Any,
    cache: Any,
    tokenizer: Any,
    sidecar: str | Mapping[str, Any] = DEFAULT_ENDPOINT,
    **settings: Any,
) -> _Generator:
    """`kind(model, cache, tokenizer, **settings)`, for exllamav3's Generator or AsyncGenerator.

    `sidecar` is an endpoint, or the options with one among them. It need not be up yet; if it is, a drafter
    that doesn't fit raises ValueError. Closing the generator closes the connection, the log and the trace.
    """
    if not isinstance(sidecar, str | Mapping):
        raise ValueError(f"sidecar must be an endpoint or a dictionary of options, not {sidecar!r:.80}")
    options = Options.parse({"endpoint": sidecar} if isinstance(sidecar, str) else sidecar)
    if rivals := [key for key in _RIVALS if settings.pop(key, None)]:
        raise ValueError(f"the sidecar is this generator's drafter, so it takes no {rivals[0]}")
    if (given := settings.pop("num_draft_tokens", None)) is not None:
        given = whole_number("num_draft_tokens", given, 1, MAX_DRAFTS)
    settings.pop("dynamic_draft_tokens", None)  # the confidences do that job
    check_interface()
    name = str(model.config.directory)
    with ExitStack() as stack:
        client = stack.enter_context(options.connect())
        asker = _start_asker(client, options, model, given, stack)
        drafts = 0 if options.shadow else given or _default_drafts(asker, model, cache)
        if address := options.metrics_address(0):
            server = serve_metrics(address, asker.tally, client)
            stack.callback(server.close)
            logger.info("the sidecar adapter's metrics are at %s/metrics", server.url)
        if trace := options.open_trace(0):
            stack.enter_context(trace).start(_ENGINE, name)
        resources = ExitStack()
        stand_in = DraftModel(asker, trace, drafts, name, options.prefix_cache, resources.close)
        made = kind(
            model,
            cache,
            tokenizer,
            draft_model=stand_in,
            draft_cache=DraftCache(cache.max_num_tokens),
            **settings,
        )
        _follow(made, stand_in)
        resources.push(stack.pop_all())
    atexit.register(resources.close)  # few programs close their generator, and a shadow has rounds in hand
    resources.callback(atexit.unregister, resources.close)
    return made


def _follow(made: Any, stand_in: DraftModel) -> None:
    stand_in.follow(getattr(made, "generator", made))
    if hasattr(made, "generator"):  # older asynchronous ones don't close the generator that they wrap
        close = made.close

        async def close_both() -> None:
            await close()
            stand_in.close()

        made.close = close_both


def _start_asker(
    client: Client, options: Options, model: Any, drafts: int | None, stack: ExitStack
) -> Asker | Shadower:
    check, name = partial(check_fit, model), str(model.config.directory)
    asker: Asker | Shadower
    if log := options.open_log():
        stack.enter_context(log)
    if log and options.shadow:
        shadow = Shadow(client, log)
        shadow.start(_ENGINE, name, check)
        asker = Shadower(shadow)
    else:
        records = RunRecords(log, "live", _ENGINE, name, drafts) if log else None
        asker = Asker(client, options, check, records, model.config.vocab_size)
    stack.callback(asker.close)
    return asker


def _default_drafts(asker: Asker | Shadower, model: Any, cache: Any) -> int:
    """A whole block, unless a recurrent state cannot be rolled back so far."""
    if info := asker.poll():
        drafts = served_drafts(info)
    else:
        drafts = DEFAULT_DRAFTS
        logger.warning("no sidecar has answered yet. Once one does, up to %d drafts a round are used", drafts)
    if not model.caps.get("recurrent_states"):
        return drafts
    if not cache.max_history:
        raise ValueError(
            f"to undo rejected drafts, this recurrent model needs Cache(..., max_history={drafts})"
        )
    return min(drafts, cache.max_history)

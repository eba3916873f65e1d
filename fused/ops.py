"""A set of ops, chosen once at load, so that the model has no branches for fused kernels."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import torch

from ..exl3.interface import Backend
from .reference import (
    attention,
    grouped_attention,
    kv,
    latent,
    logits,
    markov,
    norms,
    residual,
    routing,
    sampling,
    selector,
    streams,
)
from .types import MarkovHead, MarkovWeights


class Ops:
    """The references give each op's signature and meaning. mypy holds callers and back ends to them."""

    name = "reference"
    prescale_taps = staticmethod(norms.prescale_taps)
    rms_norm = staticmethod(norms.rms_norm)
    store_context = staticmethod(kv.store_context)
    open_block = staticmethod(streams.open_block)
    enter_sublayer = staticmethod(streams.enter_sublayer)
    split_query_and_kv = staticmethod(kv.split_query_and_kv)
    attend = staticmethod(attention.attend)
    route = staticmethod(routing.route)
    close_block = staticmethod(streams.close_block)
    embed_block = staticmethod(residual.embed_block)
    add_and_norm = staticmethod(residual.add_and_norm)
    convolve = staticmethod(residual.convolve)
    swiglu = staticmethod(residual.swiglu)
    store_keys_and_values = staticmethod(grouped_attention.store_keys_and_values)
    attend_grouped = staticmethod(grouped_attention.attend_grouped)
    absorb_queries = staticmethod(latent.absorb_queries)
    expand_values = staticmethod(latent.expand_values)
    scale_logits = staticmethod(logits.scale_logits)
    select_drafts = staticmethod(selector.select_drafts)
    sample_draft = staticmethod(sampling.sample_draft)
    markov_head: Callable[[MarkovWeights, Backend, torch.device, torch.dtype], MarkovHead] = staticmethod(
        markov.MarkovHead
    )

    def replacing(self, **ops: Callable[..., Any]) -> Self:
        changed = copy(self)
        vars(changed).update(ops)
        return changed


OP_NAMES = tuple(name for name, value in vars(Ops).items() if isinstance(value, staticmethod))
REFERENCE_OPS = Ops()

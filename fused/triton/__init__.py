"""Each op as Triton kernels. The module of the same name under `reference/` defines its result."""

from ..ops import Ops
from . import attention, grouped_attention, kv, latent, markov, norms, residual, routing, sampling, streams
from .head import logits, selector


class TritonOps(Ops):
    name = "triton"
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
    markov_head = staticmethod(markov.MarkovHead)


TRITON_OPS = TritonOps()

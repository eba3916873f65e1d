"""Each op as Triton kernels. The module of the same name under `reference/` defines its result."""

from ..ops import Ops
from . import attention, grouped_attention, kv, markov, norms, residual, routing, sampling, streams

TRITON_OPS = Ops(
    name="triton",
    prescale_taps=norms.prescale_taps,
    rms_norm=norms.rms_norm,
    store_context=kv.store_context,
    open_block=streams.open_block,
    enter_sublayer=streams.enter_sublayer,
    split_query_and_kv=kv.split_query_and_kv,
    attend=attention.attend,
    route=routing.route,
    close_block=streams.close_block,
    embed_block=residual.embed_block,
    add_and_norm=residual.add_and_norm,
    swiglu=residual.swiglu,
    store_keys_and_values=grouped_attention.store_keys_and_values,
    attend_grouped=grouped_attention.attend_grouped,
    sample_draft=sampling.sample_draft,
    markov_head=markov.MarkovHead,
)

"""A set of ops, chosen once at load, so that the model has no branches for fused kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .reference import attention, grouped_attention, kv, markov, norms, residual, routing, sampling, streams
from .types import Draw, MarkovHead, Streams


@dataclass(frozen=True)
class Ops:
    """The function of the same name under `reference/` gives each signature and its meaning."""

    name: str
    prescale_taps: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    store_context: Callable[..., None]
    open_block: Callable[..., tuple[Streams, Tensor, Tensor]]
    enter_sublayer: Callable[..., tuple[Streams, Tensor]]
    split_query_and_kv: Callable[..., tuple[Tensor, Tensor]]
    attend: Callable[..., Tensor]
    route: Callable[..., tuple[Tensor, Tensor]]
    close_block: Callable[..., tuple[Tensor, Tensor]]
    embed_block: Callable[..., tuple[Tensor, Tensor, Tensor]]
    add_and_norm: Callable[..., tuple[Tensor, Tensor]]
    swiglu: Callable[..., tuple[Tensor, Tensor]]
    store_keys_and_values: Callable[..., None]
    attend_grouped: Callable[..., Tensor]
    sample_draft: Callable[..., Draw]
    markov_head: Callable[..., MarkovHead]


REFERENCE_OPS = Ops(
    name="reference",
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


def select_ops(backend_name: str) -> Ops:
    """The ops that go with a matrix back end."""
    if backend_name in ("triton", "exllamav3"):
        from .triton import TRITON_OPS

        return TRITON_OPS
    if backend_name.startswith("native"):
        from .native import NATIVE_OPS

        return NATIVE_OPS
    return REFERENCE_OPS

"""Random weights in the released formats, so that benchmarks and checks need no download."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...exl3.formats import DenseMatrix, Matrix
from ...exl3.formats.random import Format, outline_matrix, random_matrix
from ..families.deepseek.config import V4, DeepSeekConfig
from ..families.dense.attention import AttentionSpec
from ..families.dense.config import DenseConfig
from ..families.dense.dflash2 import ConvolutionSpec, SelectorSpec
from ..families.dense.rotary import plain_rotary
from ..families.recognition import layout_of
from ..model.config import Config

V41_FLASH = DeepSeekConfig(
    vocab_size=129280,
    hidden_size=5120,
    target_layers=40,
    tap_layers=(37, 38, 39),
    max_positions=1 << 20,
    stages=3,
    block_size=5,
    noise_token=128799,
    window=128,
    heads=64,
    head_size=512,
    rotary_channels=64,
    rope_theta=10000.0,
    query_rank=1280,
    output_groups=8,
    output_rank=1024,
    experts=128,
    top_k=3,
    expert_size=2304,
    routed_scale=1.5,
    swiglu_limit=10.0,
    stream_copies=4,
    sinkhorn_iterations=20,
    mix_floor=1e-6,
    norm_eps=1e-20,
    markov_rank=256,
)
V41_TINY = replace(
    V41_FLASH,
    vocab_size=512,
    hidden_size=128,
    target_layers=4,
    tap_layers=(1, 2, 3),
    stages=2,
    noise_token=3,
    window=16,
    heads=4,
    head_size=128,
    query_rank=128,
    output_groups=2,
    output_rank=128,
    experts=4,
    top_k=2,
    expert_size=128,
    sinkhorn_iterations=4,
    markov_rank=32,
)
V4_FLASH = replace(
    V41_FLASH,
    family=V4,
    hidden_size=4096,
    target_layers=43,
    tap_layers=(41, 42, 43),
    query_rank=1024,
    experts=256,
    top_k=6,
    expert_size=2048,
    norm_eps=1e-6,
)
V4_TINY = replace(V41_TINY, family=V4, tap_layers=(2, 3, 4), norm_eps=1e-6)
QWEN3_8B = DenseConfig(
    vocab_size=151936,
    hidden_size=4096,
    target_layers=36,
    tap_layers=(2, 10, 18, 26, 34),
    max_positions=40960,
    stages=5,
    block_size=7,
    noise_token=151669,
    heads=32,
    kv_heads=8,
    head_size=128,
    mlp_size=12288,
    rotary=plain_rotary(1e6, 128),
    sliding_windows=(None,) * 5,
    norm_eps=1e-6,
    markov_rank=256,
)
DENSE_TINY = replace(
    QWEN3_8B,
    vocab_size=512,
    hidden_size=128,
    target_layers=4,
    tap_layers=(1, 2, 3),
    stages=2,
    block_size=5,
    noise_token=3,
    window=16,
    heads=4,
    kv_heads=2,
    head_size=64,
    mlp_size=256,
    rotary=plain_rotary(1e6, 64),
    sliding_windows=(None, 6),
    markov_rank=32,
)
_DFLASH2: dict[str, Any] = {
    "first_draft_row": 1,
    "markov_rank": 0,
    "markov_kind": "none",
    "confidence_head": False,
    "confidence_reads_markov": False,
    "attention": AttentionSpec(sliding_causal=False, window_per_row=True),
    "convolution": ConvolutionSpec(rows=2, group_size=16),
}
DFLASH2_QWEN38_27B = replace(
    QWEN3_8B,
    **_DFLASH2,
    vocab_size=248320,
    hidden_size=5120,
    target_layers=64,
    tap_layers=(6, 20, 34, 48, 62),
    max_positions=262144,
    block_size=8,
    noise_token=248070,
    window=2047,
    mlp_size=17408,
    rotary=plain_rotary(1e7, 128),
    sliding_windows=(2048,) * 5,
    selector=SelectorSpec(rank=256, top_k=16),
)
DFLASH2_TINY = replace(
    DENSE_TINY, **_DFLASH2, block_size=6, sliding_windows=(17, 17), selector=SelectorSpec(rank=32, top_k=16)
)
# name: (config, whether its linears are as first published, or in some format, rather than in EXL3)
_NAMED: dict[str, tuple[Config, bool | Format]] = {
    "v41": (V41_FLASH, False),
    "v41-native": (V41_FLASH, True),
    "v4": (V4_FLASH, False),
    "v4-native": (V4_FLASH, True),
    "qwen3-8b": (QWEN3_8B, False),
    "qwen3-8b-native": (QWEN3_8B, True),
    "dflash2": (DFLASH2_QWEN38_27B, False),
    "dflash2-native": (DFLASH2_QWEN38_27B, True),
    "dflash2-w4a16": (DFLASH2_QWEN38_27B, "w4a16"),
    "tiny": (V41_TINY, False),
    "tiny-v4": (V4_TINY, True),
    "tiny-dense": (DENSE_TINY, False),
    "tiny-dense-native": (DENSE_TINY, True),
    "tiny-dflash2": (DFLASH2_TINY, "w4a16"),
}

_FAST_ROTARY_CHANNELS, _FAST_ROTARY_GAIN = 8, 64


class SyntheticWeights:
    """A weight's values depend on its name and the seed alone. With `meta`, it has a shape but no values.

    Linears are EXL3, or with `native` as first published. If that is a format, all but the head are in it.

    A block's noise rows differ only by position, so plain random weights send them all to the same
    experts, which would flatter a benchmark. `scatter_routing` makes attention depend on position sharply.
    """

    def __init__(
        self,
        config: Config,
        *,
        native: bool | Format = False,
        seed: int = 0,
        meta: bool = False,
        scatter_routing: bool = False,
    ) -> None:
        self.config, self.layout, self.target, self._native = config, layout_of(config), config.target, native
        self.on_read: Callable[[int], None] = lambda nbytes: None
        self._seed, self._meta, self._scatter_routing = seed, meta, scatter_routing
        self._seen: set[str] = set()

    @property
    def nbytes(self) -> int:
        plain = sum(self.tensor_outline(name).nbytes for name in self.layout.tensors)
        return plain + sum(self.matrix_outline(name).nbytes for name in self.layout.linears)

    def tensor_outline(self, name: str) -> Tensor:
        dtype = torch.bfloat16 if name.endswith((".weight", "_codebook")) else torch.float32
        return torch.empty(self.layout.tensors[name], dtype=dtype, device="meta")

    def matrix_outline(self, name: str) -> Matrix:
        format, k, n, bits = self._form(name)
        return outline_matrix(format, k, n, bits=bits)

    def tensor(self, name: str) -> Tensor:
        outline = self.tensor_outline(name)
        if self._meta:
            return outline
        shape, dtype = self.layout.tensors[name], outline.dtype
        if len(shape) == 2:
            dense = random_matrix("dense", *shape[::-1], dtype=dtype, generator=self._generator(name))
            assert isinstance(dense, DenseMatrix)
            tensor = dense.weight.mul_(shape[1] ** 0.5) if name == self.layout.embedding else dense.weight
        else:
            centre = 1 if name.endswith(("norm.weight", "_scale", "_scalar")) or "_norm." in name else 0
            spread = 0.01 if name.endswith("gate.bias") else 0.2  # a large bias would pin the routing
            tensor = (centre + spread * torch.randn(shape, generator=self._generator(name))).to(dtype)
        if (
            self._scatter_routing
            and isinstance(self.config, DeepSeekConfig)
            and name.endswith("kv_norm.weight")
        ):
            tensor[-self.config.rotary_channels :][:_FAST_ROTARY_CHANNELS] *= _FAST_ROTARY_GAIN
        self._count(name, tensor.nbytes)
        return tensor

    def matrix(self, name: str) -> Matrix:
        if self._meta:
            return self.matrix_outline(name)
        format, k, n, bits = self._form(name)
        matrix = random_matrix(format, k, n, bits=bits, generator=self._generator(name))
        self._count(name, matrix.nbytes)
        return matrix

    def target_ids(self) -> Tensor | None:
        """A pruned vocabulary is spread evenly over the target's."""
        kept = self.config.draft_vocab_size
        return torch.arange(kept) * self.config.vocab_size // kept if self.layout.pruned else None

    def frequent_tokens(self) -> list[int]:
        return list(range(self.config.vocab_size))

    def identity(self) -> str:
        return f"synthetic-{self._seed}"

    def _form(self, name: str) -> tuple[Format, int, int, int]:
        """The format, sizes and bits of a linear. EXL3 rates are those of V4.1's EXL3 release."""
        is_head, is_routed = name == self.layout.head, ".experts." in name
        is_deepseek = isinstance(self.config, DeepSeekConfig)
        format: Format = "exl3"
        if name.endswith("wo_a"):
            format = "fp8"
        elif isinstance(self._native, str) and not (is_head or name in self.layout.unquantized):
            format = self._native
        elif name in self.layout.unquantized or (self._native and (is_head or not is_deepseek)):
            format = "dense"
        elif self._native:
            format = "fp4" if is_routed else "fp8"
        return format, *self.layout.linears[name], 6 if is_head else 2 if is_routed else 5

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(name.encode(), self._seed))

    def _count(self, name: str, nbytes: int) -> None:
        if name not in self._seen:
            self._seen.add(name)
            self.on_read(nbytes)


def named_weights(name: str, *, meta: bool = False) -> SyntheticWeights:
    if name not in _NAMED:
        raise ValueError(f"--synthetic must be one of {', '.join(_NAMED)}, not {name!r}")
    config, native = _NAMED[name]
    return SyntheticWeights(config, native=native, meta=meta, scatter_routing=True)

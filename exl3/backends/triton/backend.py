"""Sorts a product's matrices among the kernels."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from subprocess import CalledProcessError

import torch
import triton
from torch import Tensor

from ...formats import DenseMatrix, Fp8Matrix, Matrix
from ...interface import Expert, ExpertBank, Linear, Reader
from .exl3_linear import Exl3Products
from .experts.bank import Bank
from .inputs import check_input, common_width
from .plain.linear import PlainProducts
from .staging import Staging
from .table import Placed, format_of, supported


class TritonBackend:
    """Sums are always fp32. With bfloat16, linears in bf16 or DeepSeek's FP8 take bf16 inputs, and other
    quantised ones and all experts scaled fp16 ones. With float32, every input keeps at least 22 bits."""

    name = "triton"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"the triton back end computes in float32 or bfloat16, not {dtype}")
        self._device = torch.empty(0, device=device).device  # with its index
        self._dtype = dtype
        if self._device.type == "cuda":
            _start_driver()

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        return _Linear(matrices, self._device, self._dtype, grouped=False)

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        return _Linear(matrices, self._device, self._dtype, grouped=True)

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        return Bank(routed, shared, swiglu_limit, self._device, self._dtype)


def stage_input(x: Tensor, readers: Iterable[Reader]) -> tuple[Staging, ...]:
    """Buffers for those of x's readers that transform it first. The launch that writes x must fill them."""
    products = map(inspect.unwrap, readers)
    return tuple(staging for each in products if isinstance(each, _Linear) for staging in each.stage(x))


def own_bank(reader: Reader | None) -> Bank | None:
    """The bank behind any wrappers, if it is this back end's."""
    bank = inspect.unwrap(reader) if reader else None
    return bank if isinstance(bank, Bank) else None


def _start_driver() -> None:
    """Triton compiles a C module at its first launch. Find out now, not after loading, if it can't."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        raise ValueError(
            f"Triton can't start ({error}); it needs the CUDA driver, a C compiler and Python's headers"
        ) from error


class _Linear:
    def __init__(
        self, matrices: Sequence[Matrix], device: torch.device, dtype: torch.dtype, *, grouped: bool
    ) -> None:
        width = common_width(matrices)
        self._in_features = width * len(matrices) if grouped else width
        self._out_features, self._device, self._grouped = 0, device, grouped
        by_kernel: dict[int | None, list[Placed]] = defaultdict(list)
        for index, matrix in enumerate(map(supported, matrices)):
            placed = Placed(matrix, index * width if grouped else 0, self._out_features)
            by_kernel[format_of(matrix) if isinstance(matrix, DenseMatrix | Fp8Matrix) else None].append(
                placed
            )
            self._out_features += matrix.out_features
        self._products = [
            (Exl3Products if plain_format is None else PlainProducts)(group, device, dtype)
            for plain_format, group in by_kernel.items()
        ]
        self.nbytes = sum(products.nbytes for products in self._products)

    def stage(self, x: Tensor) -> list[Staging]:
        check_input(x, self._in_features, self._device)
        return [
            each.stage(x) for each in self._products if isinstance(each, Exl3Products) and not self._grouped
        ]

    def __call__(self, x: Tensor) -> Tensor:
        check_input(x, self._in_features, self._device)
        out = torch.empty(len(x), self._out_features, dtype=torch.float32, device=x.device)
        if len(x):
            with torch.cuda.device_of(x):
                for products in self._products:
                    products.write(x, out)
        return out

"""Compiles our EXL3 kernels, and exllamav3's from its installed sources, for sm_86."""

import os
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

import torch
import triton

from ....exl3.backends.exllamav3.extension import extension_sources, installed_version
from ....exl3.backends.triton import TritonBackend
from ....exl3.formats.random import random_matrix
from ....exl3.interface import Expert
from ....exl3.launch import Launch, intercept_launches
from ...compile import compile_launch, cuobjdump
from ...progress import progress_bar
from .loops import decoding_loops

# At the V4.1 drafter's rates: its expert kernel, and its general kernel at its widest tile.
_PEER_KERNELS = {
    2: {"exl3_moe_coop_a_kernel": "2, 2, true", "exl3_gemm_kernel": "2, false, true, 2, EXL3_GEMM_SHAPE_4"},
    5: {"exl3_gemm_kernel": "5, false, true, 2, EXL3_GEMM_SHAPE_4"},
    6: {"exl3_gemm_kernel": "6, false, true, 2, EXL3_GEMM_SHAPE_4"},
}
_PEER_FLAGS = ("-std=c++17", "-O3", "--use_fast_math", "--expt-relaxed-constexpr")  # as it is built
_PEER_UNIT = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
#include "quant/exl3_moe_coop_kernel.cuh"
#include "quant/exl3_gemm_kernel.cuh"
using namespace exl3_moe_coop_ns;
void* kernel() {{ return (void*) {}<{}>; }}
"""
# Only its host code needs torch and cuBLAS, so a few declarations stand in for their headers.
_HOST_HEADERS = {
    "c10/util/Exception.h": "#define TORCH_CHECK(...)\n",
    "ATen/Tensor.h": "namespace at { class Tensor; }\nnamespace c10 { template <class> class optional; }\n",
}


def compare() -> dict[str, Any]:
    rows, missing, version = [], None, None
    with progress_bar("Compiling for sm_86", len(_PEER_KERNELS)) as advance:
        for bits, peers in _PEER_KERNELS.items():
            launch = _our_launch(bits)
            rows.append(_row(bits, "dspark", launch.name, compile_launch(launch, 86).sass))
            try:
                version = installed_version()
                rows += [_row(bits, "exllamav3", name, _compile_peer(name, peers[name])) for name in peers]
            except PackageNotFoundError:
                missing = "it is not installed; `pip install --no-deps exllamav3==1.7.4` is enough"
            except (OSError, ValueError) as error:
                missing = str(error)
            advance(1)
    versions = {"triton": triton.__version__, "exllamav3": version}
    return {"architecture": 86, "versions": versions, "loops": rows, "exllamav3_missing": missing}


def _row(bits: int, source: str, kernel: str, sass: str) -> dict[str, Any]:
    loops = decoding_loops(sass)
    if not loops:
        raise ValueError(f"found no decoding loop in {kernel}")
    loop = min(loops, key=lambda loop: loop.per_weight)
    counts = {"instructions": loop.instructions, "weights": loop.weights, "per_weight": loop.per_weight}
    return {"bits": bits, "source": source, "kernel": kernel, **counts}


def _our_launch(bits: int) -> Launch:
    """The kernels take their sizes at run time, so a small matrix gets the code of a large one."""
    backend, matrix = TritonBackend("meta", torch.bfloat16), random_matrix("exl3", 128, 128, bits=bits)
    x = torch.empty(5, 128, dtype=torch.bfloat16, device="meta")
    launches: list[Launch] = []
    with intercept_launches(launches.append):
        if bits == 2:
            expert, choices = Expert(matrix, matrix, matrix), x.new_empty(5, 1, dtype=torch.int64)
            backend.expert_bank([expert], expert, 10.0)(x, choices, choices.float())
        else:
            backend.linear([matrix])(x)
    return launches[1]


def _compile_peer(name: str, parameters: str) -> str:
    sources, nvcc = extension_sources(), _find_nvcc()
    statuses = sorted(set(re.findall(r"CUBLAS_STATUS_\w+", (sources / "util.cuh").read_text())))
    files = {
        **_HOST_HEADERS,
        "cublas_v2.h": f"enum cublasStatus_t {{ {', '.join(statuses)} }};\n",
        "unit.cu": _PEER_UNIT.format(name, parameters),
    }
    with tempfile.TemporaryDirectory() as folder:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(f"#pragma once\n{text}" if path.endswith(".h") else text)
        command = [nvcc, *_PEER_FLAGS, "-cubin", "-arch=sm_86", "-w", "-I.", f"-I{sources}", "unit.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode != 0:
            raise OSError(f"nvcc failed on {name}: {result.stderr.strip()[:500]}")
        return cuobjdump("-sass", Path(folder, "unit.cubin"))


def _find_nvcc() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    if nvcc is None:
        raise OSError(f"nvcc is neither on PATH nor in {toolkit}; set CUDA_HOME to a CUDA toolkit")
    return nvcc

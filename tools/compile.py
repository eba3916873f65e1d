"""Compiles Triton launches for a CUDA architecture, with no card and without running them."""

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from ..exl3.launch import Launch

SHARED_MEMORY_LIMITS = {86: 101_376, 90: 232_448}  # bytes per block
_MOST_WORKERS = 8  # each imports torch


@dataclass(frozen=True)
class CompiledLaunch:
    name: str
    architecture: int
    warps: int
    shared_bytes: int
    registers: int  # per thread
    local_bytes: int  # per thread: spilled registers, and whatever else went on the stack
    sass: str
    ptx: str
    ttgir: str  # shows the layouts that Triton chose

    @property
    def usage(self) -> dict[str, Any]:
        fields = ("name", "warps", "registers", "shared_bytes", "local_bytes")
        return {field: getattr(self, field) for field in fields}


def compile_launch(launch: Launch, architecture: int) -> CompiledLaunch:
    """Builds the specialisation that Triton's JIT would. The tensors may be on the CPU or the meta device."""
    return _build(launch.kernel, architecture, *_specialise(launch, architecture))


def compile_launches(launches: Iterable[Launch], architecture: int) -> Iterator[CompiledLaunch]:
    """Each specialisation once, in several processes. A real launch then finds it in Triton's cache."""
    workers = ProcessPoolExecutor(
        min(len(os.sched_getaffinity(0)), _MOST_WORKERS), multiprocessing.get_context("spawn")
    )
    try:
        jobs = [
            workers.submit(
                _build_by_name,
                launch.kernel.fn.__module__,
                launch.name,
                architecture,
                *_specialise(launch, architecture),
            )
            for launch in _distinct(launches)
        ]
        yield from (job.result() for job in jobs)
    finally:
        workers.shutdown(cancel_futures=True)


def _specialise(launch: Launch, architecture: int) -> tuple[dict[str, Any], list[Any]]:
    """The options, then the signature, constants and attributes: plain values, which can be pickled."""
    options, *source = launch.kernel._pack_args(
        _backend(architecture), dict(launch.kwargs), *_bind(launch, architecture)
    )
    return options.__dict__, source


def _build_by_name(module: str, name: str, *rest: Any) -> CompiledLaunch:
    return _build(getattr(import_module(module), name), *rest)


def _build(kernel: Any, architecture: int, options: dict[str, Any], source: list[Any]) -> CompiledLaunch:
    compiled = triton.compile(
        ASTSource(kernel, *source), target=_backend(architecture).target, options=options
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", cuobjdump("-res-usage", cubin))}
        sass = cuobjdump("-sass", cubin)
    return CompiledLaunch(
        name=kernel.fn.__name__,
        architecture=architecture,
        warps=compiled.metadata.num_warps,
        shared_bytes=compiled.metadata.shared,
        registers=usage["REG"],
        local_bytes=usage["STACK"] + usage["LOCAL"],
        sass=sass,
        ptx=compiled.asm["ptx"],
        ttgir=compiled.asm["ttgir"],
    )


def distinct_launches(launches: Iterable[Launch]) -> list[Launch]:
    """The first Triton launch of each specialisation. Native launches are left out."""
    return list(_distinct(launches))


def _distinct(launches: Iterable[Launch]) -> Iterator[Launch]:
    seen = set()
    for launch in launches:
        if launch.grid is not None:
            _, specialisation, options = _bind(launch, 86)
            if (key := (id(launch.kernel), repr((specialisation, sorted(options.items()))))) not in seen:
                seen.add(key)
                yield launch


def cuobjdump(option: str, cubin: Path) -> str:
    """Runs the copy that comes with Triton, which finds its disassembler through the environment."""
    tools = triton.knobs.nvidia
    environment = {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    command = [tools.cuobjdump.path, option, str(cubin)]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def _bind(launch: Launch, architecture: int) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
    if not isinstance(launch.kernel, JITFunction):
        raise ValueError(f"cannot compile {launch.name}: it is native, or TRITON_INTERPRET is set")
    return _binder(launch.kernel, architecture)(*launch.args, **launch.kwargs)


@cache
def _binder(kernel: Any, architecture: int) -> Any:
    return create_function_from_signature(kernel.signature, kernel.params, _backend(architecture))


@cache
def _backend(architecture: int) -> Any:
    return make_backend(GPUTarget("cuda", architecture, 32))

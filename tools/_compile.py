"""Compiles Triton launches for a CUDA architecture, with no card and without running them."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from ..exl3._launch import Launch

SHARED_MEMORY_LIMITS = {86: 101_376, 90: 232_448}  # bytes per block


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


def compile_launch(launch: Launch, architecture: int) -> CompiledLaunch:
    """Builds the specialisation that Triton's JIT would. The tensors may be on the CPU or the meta device."""
    backend = _backend(architecture)
    arguments, specialisation, extras = _bind(launch, architecture)
    options, signature, constants, attributes = launch.kernel._pack_args(
        backend, dict(launch.kwargs), arguments, specialisation, extras
    )
    source = ASTSource(launch.kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=backend.target, options=options.__dict__)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", cuobjdump("-res-usage", cubin))}
        sass = cuobjdump("-sass", cubin)
    return CompiledLaunch(
        name=launch.name,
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
    first: dict[tuple[int, str], Launch] = {}
    for launch in launches:
        if launch.grid is not None:
            _, specialisation, options = _bind(launch, 86)
            first.setdefault((id(launch.kernel), repr((specialisation, sorted(options.items())))), launch)
    return list(first.values())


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

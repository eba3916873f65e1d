"""exllamav3's CPU expert kernel, compiled from its installed sources as a benchmark peer."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import torch
from torch import Tensor

from ....exl3.backends.native.arena import Arena
from ....exl3.formats import Exl3Matrix
from ....exl3.interface import Expert

VERSION = "1.7.4"  # trimming depends on the source text
RATES = (2, 5)
# Its own names. Those ending in _sk split sums between threads; the last three are AVX-512.
TIERS = ("avx2", "avx2_sk", "avx_vnni", "avx_vnni_sk", "bw", "vnni", "vbmi")

_WRAPPERS = """
extern "C" int peer_select(const char* tier) {
    const auto supported = exl3_moe_cpu_supported_tiers();
    if (!std::count(supported.begin(), supported.end(), tier)) return 0;
    exl3_moe_cpu_select_tier(tier);
    return 1;
}
extern "C" int peer_group(double bits) { return exl3_moe_cpu_swizzle_group(bits); }
extern "C" int peer_planar(double bits) { return exl3_moe_cpu_planar_layout(bits); }
extern "C" void peer_run(int64_t layer, at::Half* x, int32_t* ids, at::Half* weights, float* out,
                         int rows, int threads) {
    exl3_moe_cpu_forward_raw(layer, x, ids, weights, out, rows, 1, threads);
}
extern "C" int64_t peer_make(void** data, int experts, int hidden, int inner, int bits, double limit) {
    std::vector<at::Tensor> t[9], none;
    for (int i = 0; i < 3 * experts; ++i, data += 3) {
        const int role = i % 3, k = role == 2 ? inner : hidden, n = role == 2 ? hidden : inner;
        t[3 * role].push_back(at::from_blob(data[0], {k / 16, n / 16, 16 * bits}, at::kShort));
        t[3 * role + 1].push_back(at::from_blob(data[1], {k}, at::kHalf));
        t[3 * role + 2].push_back(at::from_blob(data[2], {n}, at::kHalf));
    }
    return exl3_moe_cpu_make_layer(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8],
                                   none, none, none, 0, limit, 0, 1);
}
"""


class PeerUnavailable(OSError):
    """The peer can't be built or run here; the message says why."""


class PeerExperts:
    """Gated mul1 experts of one shape and rate, repacked as exllamav3's own loader would."""

    def __init__(self, tier: str, experts: Sequence[Expert], limit: float) -> None:
        library = _load(tier)
        if library is None:
            raise PeerUnavailable(f"this processor lacks its {tier} tier")
        self._library = library
        self._arena = Arena()  # the same huge pages as our own weights get
        matrices = [matrix for expert in experts for matrix in expert if isinstance(matrix, Exl3Matrix)]
        self._tensors = [t for m in matrices for t in (self._repack(m), m.suh, m.svh)]
        addresses = (ctypes.c_void_p * len(self._tensors))(*(t.data_ptr() for t in self._tensors))
        gate = matrices[0]
        sizes = (len(experts), gate.in_features, gate.out_features, int(gate.bits))
        self._layer = self._library.peer_make(addresses, *sizes, ctypes.c_double(limit))

    def bind(self, x: Tensor, expert: int) -> Callable[[], Tensor]:
        """A call that sends every row of x through one expert."""
        rows = len(x)
        ids, out = torch.full((rows,), expert, dtype=torch.int32), torch.empty(x.shape)
        buffers = (x.half(), ids, torch.ones(rows, dtype=torch.float16), out)
        addresses = [ctypes.c_void_p(buffer.data_ptr()) for buffer in buffers]

        def run() -> Tensor:
            self._library.peer_run(self._layer, *addresses, rows, torch.get_num_threads())
            return buffers[-1]

        return run

    def _repack(self, matrix: Exl3Matrix) -> Tensor:
        bits = ctypes.c_double(matrix.bits)
        words = matrix.trellis.view(torch.int32)
        if self._library.peer_planar(bits):
            words = words.unflatten(2, (8, -1)).transpose(2, 3)
        if group := self._library.peer_group(bits):
            words = words.unflatten(1, (-1, group)).transpose(0, 1)
        return self._arena.allocate(words.nbytes).view(torch.int32).view(words.shape).copy_(words)


def available_tiers() -> list[str]:
    """The peer's instruction sets that this processor runs. The first call may compile it."""
    return [tier for tier in TIERS if _load(tier)]


@cache
def _load(tier: str) -> ctypes.CDLL | None:
    # The peer can't change its tier while it holds weights, so each tier gets a copy of the library.
    with tempfile.TemporaryDirectory(dir=_build().parent) as folder:
        library = ctypes.CDLL(str(shutil.copy(_build(), Path(folder, f"{tier}.so"))))
    os.environ["EXL3_MOE_CPU_PIN"] = "0"  # or it would confine this thread to one core for good
    library.peer_make.restype = _Handle
    return library if library.peer_select(tier.encode()) else None


class _Handle(ctypes.c_int64):
    """As a subclass it stays 64 bits wide when passed back."""


@cache
def _build() -> Path:
    sources = _sources()
    texts = {path.name: _trim(path.read_text()) for path in sorted(sources.glob("moe_mul1*.cpp"))}
    del texts["moe_mul1_bench.cpp"]  # picks its fastest tier; we time them all
    texts["moe_mul1.cpp"] += _WRAPPERS
    key = hashlib.sha256(f"{torch.__version__}{torch.__file__}{texts}".encode()).hexdigest()[:16]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = home / "dspark" / f"exllamav3-cpu-{key}.so"
    if library.exists():
        return library
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise PeerUnavailable("no C++ compiler was found to build it")
    library.parent.mkdir(parents=True, exist_ok=True)
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:

        def run_compiler(*arguments: str) -> None:
            done = subprocess.run([compiler, *arguments], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise PeerUnavailable(f"it did not compile: {done.stderr.strip()[-300:]}")

        def compile_file(name: str) -> str:
            Path(folder, name).write_text(texts[name])
            # -Ofast is upstream's choice. Linking with it would flush denormals in the whole process.
            run_compiler("-std=c++20", "-Ofast", "-fPIC", f"-I{sources}", f"-I{root / 'include'}", "-c", name)
            return name.replace(".cpp", ".o")

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            objects = list(pool.map(compile_file, texts))
        run_compiler("-shared", *objects, f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-o", "peer.so")
        Path(folder, "peer.so").replace(library)
    return library


def _sources() -> Path:
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        raise PeerUnavailable("it is built only on x86-64 Linux")
    advice = f"run `pip install --no-deps exllamav3=={VERSION}`"
    try:
        package = distribution("exllamav3")  # importing it would start its CUDA build
    except PackageNotFoundError:
        raise PeerUnavailable(f"it is not installed; {advice}") from None
    sources = Path(str(package.locate_file("exllamav3/exllamav3_ext/cpu")))
    if package.version.split("+")[0] != VERSION or not (sources / "moe_mul1.cpp").exists():
        raise PeerUnavailable(f"the sources of version {VERSION} are needed; {advice}")
    return sources


def _trim(text: str) -> str:
    """Drops the dispatchers' calls for rates that aren't measured, which take minutes to compile."""

    def keep_measured(call: re.Match[str]) -> str:
        half_rate = "true" in call[0] or "_HB_" in call[0]
        return call[0] if int(call["bits"]) in RATES and not half_rate else "__builtin_abort();"

    text = text.replace("<torch/extension.h>", "<ATen/ops/from_blob.h>")
    text = re.sub(r"\b\w+_tiles\w*<(?P<bits>\d), [^>]*>\([^)]*\);", keep_measured, text)
    return re.sub(r"\bAVX\w+_ROWS\((?P<bits>\d)\)", keep_measured, text)

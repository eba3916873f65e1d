"""Runs kernel tests under Triton's interpreter, and the same tests on a card where there is one.

Triton chooses between compiling and interpreting when a kernel is defined, so these tests need a process of
their own. They live in modules named `interpreted_*.py`, which pytest does not collect, and take the `device`
and `dtype` fixtures below. An ordinary test starts them:

    @on_each_device
    def test_kernels(kernel_device):
        run_kernel_tests(Path(__file__).with_name("interpreted_norm.py"), device=kernel_device)

With `device="ptx"` the kernels are compiled for sm_86, and `ptx_emulator` runs them on the CPU.
To work on one: `TRITON_INTERPRET=1 PYTHONPATH=tests pytest -p support.interpreter PATH`.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
EMULATED = os.environ.get("DSPARK_TEST_EMULATE") == "1"
ON_CARD = not (INTERPRETED or EMULATED)
_TESTS = Path(__file__).parents[1]

on_each_device = pytest.mark.parametrize(
    "kernel_device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def run_kernel_tests(*modules, device="cpu", options=(), timeout=1800):
    """Fails with the inner run's report unless it passes. `options` go to pytest, as in ("-m", "slow")."""
    if find_spec("triton") is None:
        pytest.skip("needs Triton")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    environment["DSPARK_TEST_EMULATE"] = "1" if device == "ptx" else "0"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_TESTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", __name__, "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, *options, *map(str, modules)],
        cwd=_TESTS.parent,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    if result.returncode != 0:  # which covers a run that collected nothing
        pytest.fail(
            f"kernel tests on {device} exited with {result.returncode}:\n{result.stdout}", pytrace=False
        )


@pytest.fixture(scope="session")
def device():
    import torch

    return torch.device("cuda" if ON_CARD else "cpu")


@pytest.fixture(autouse=EMULATED)
def emulated_launches():
    from dspark.exl3.launch import intercept_launches

    from .ptx_emulator import emulate

    with intercept_launches(emulate):
        yield


@pytest.fixture(params=["float32"] if INTERPRETED else ["float32", "bfloat16"])
def dtype(request):
    """The interpreter's bf16 casts truncate and its bf16 `tl.dot` multiplies bit patterns."""
    import torch

    return getattr(torch, request.param)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fills what `torch.empty` returns with NaN or huge integers, so that an unwritten cell shows."""
    import torch

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                return tensor.fill_(torch.nan)
            return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)

        return allocate_poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))

"""Starts the `interpreted_*` modules: under Triton's interpreter, and on a card where there is one."""

from pathlib import Path

import pytest

from support.interpreter import on_each_device, run_kernel_tests

HERE = Path(__file__).parent


@on_each_device
def test_each_op_alone(kernel_device):
    modules = [
        HERE / f"interpreted_{name}.py" for name in ("rows", "streams", "attention", "markov", "sampling")
    ]
    run_kernel_tests(*modules, device=kernel_device)


@on_each_device
def test_dflash2s_and_gemmas_ops(kernel_device):
    run_kernel_tests(HERE / "interpreted_dflash2.py", device=kernel_device)


@pytest.mark.slow
def test_dflash2s_and_gemmas_ops_as_compiled():
    run_kernel_tests(HERE / "interpreted_dflash2.py", device="ptx", options=("-k", "not float32"))


@on_each_device
def test_staged_inputs(kernel_device):
    run_kernel_tests(HERE / "interpreted_staging.py", device=kernel_device)


@pytest.mark.slow
def test_staged_inputs_as_compiled():
    run_kernel_tests(HERE / "interpreted_staging.py", device="ptx")


@pytest.mark.slow
def test_sampled_drafts_as_compiled():
    run_kernel_tests(HERE / "interpreted_markov.py", device="ptx", options=("-k", "sampled and bfloat16"))


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(("-m", "not slow"), id="quick"),
        pytest.param(("-m", "slow", "-k", "not golden or -3-"), id="one_case_each", marks=pytest.mark.slow),
        pytest.param(("-m", "slow", "-k", "golden and not -3-"), id="other_cases", marks=pytest.mark.slow),
    ],
)
def test_the_whole_drafter(kernel_device, options):
    run_kernel_tests(HERE / "interpreted_drafter.py", device=kernel_device, options=options, timeout=3600)

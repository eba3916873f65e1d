"""Starts the `interpreted_*` modules: under Triton's interpreter, and on a card where there is one."""

from pathlib import Path

import pytest

from support.interpreter import on_each_device, run_kernel_tests

HERE = Path(__file__).parent


def slow(selection, name):
    return pytest.param(("-m", "slow", "-k", selection), id=name, marks=pytest.mark.slow)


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
        slow("golden and -3- and float32 and not (dense- or borrowed)", "a_case_of_each_family"),
        slow("golden and -3- and float32 and (dense- or borrowed)", "a_case_of_each_format"),
        slow("golden and not (-3- and float32)", "other_cases"),
        slow("not golden", "invariance"),
    ],
)
def test_the_whole_drafter(kernel_device, options):
    run_kernel_tests(HERE / "interpreted_drafter.py", device=kernel_device, options=options, timeout=6 * 3600)

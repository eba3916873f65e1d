"""The search by exllamav3's kernels: on a stand-in, and on the real ones where there is a card."""

import inspect
import re
from importlib.metadata import PackageNotFoundError

import pytest
import torch

from dspark.exl3.quantize import gpu_search
from dspark.exl3.quantize.quantizer import quantize_matrix
from support import exllamav3_search_stand_in as stand_in
from support.matrices import make_input

pytest.importorskip("triton")

from dspark.exl3.backends.exllamav3 import extension

CPU = torch.device("cpu")


@pytest.fixture
def pretend_built(monkeypatch):
    monkeypatch.setattr(extension, "extension_is_built", lambda: True)
    monkeypatch.setattr(extension, "load_extension", lambda: stand_in)
    monkeypatch.setattr(gpu_search, "_TILES_AT_ONCE", 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_whole_and_half_rates_have_their_error(device, request):
    if device == "cpu":
        request.getfixturevalue("pretend_built")
    elif not extension.extension_is_built():
        pytest.skip("needs exllamav3's extension")
    search, weight = gpu_search.GpuSearch(torch.device(device), {3.5, 6}, "mul1"), make_input(128, 128)
    for bits in (3.5, 6):
        decoded = quantize_matrix(weight, bits, search=search).dequantize()
        assert (decoded - weight).norm() < 1.15 * 2**-bits * weight.norm()


def test_wrong_and_failing_kernels_are_caught_at_the_start(pretend_built, monkeypatch):
    def no_kernel(*args):
        raise RuntimeError("CUDA error: no kernel image\nis available")

    monkeypatch.setattr(stand_in, "quantize_tiles", lambda *args: None)
    with pytest.raises(ValueError, match="wrong on cpu: at 4 bits"):
        gpu_search.GpuSearch(CPU, {4}, "mul1")
    monkeypatch.setattr(stand_in, "quantize_tiles", no_kernel)
    with pytest.raises(ValueError, match="no kernel image is available"):
        gpu_search.GpuSearch(CPU, {4}, "mul1")


@pytest.mark.parametrize("function", ["quantize_tiles", "quantize_tiles_frac"])
def test_the_stand_in_takes_the_real_arguments(function):
    try:
        sources = extension.extension_sources()
    except PackageNotFoundError:
        pytest.skip("needs exllamav3's sources: pip install --no-deps exllamav3")
    code = (sources / "quant" / "quantize.cu").read_text()
    [declaration] = re.findall(rf"void {function}\s*\((.*?)\)\s*{{", code, re.S)
    parameters = inspect.signature(getattr(stand_in, function)).parameters
    assert [argument.split()[-1] for argument in declaration.split(",")] == list(parameters)
    assert f'm.def("{function}", &{function},' in (sources / "bindings.cpp").read_text()

"""The exllamav3 back end, on a stand-in for its extension, and on the real one where there is a card."""

import inspect
import os
import re
import sys
import weakref
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest
import torch

from dspark.drafter.checks.recorder import record
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.launch import intercept_launches
from support import exllamav3_stand_in
from support.products import EXACT, random_choices, random_expert, worst_row_error

pytest.importorskip("triton")

from dspark.exl3.backends.exllamav3 import Exllamav3Backend, extension_is_built
from dspark.exl3.backends.exllamav3 import backend as backend_module
from dspark.exl3.backends.exllamav3 import extension as extension_module
from dspark.exl3.backends.triton.backend import _start_driver
from dspark.exl3.backends.triton.experts import slabs
from dspark.exl3.selection import built_exllamav3


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("EXL3_INT8_GEMV", "2")
    torch.manual_seed(0)


@pytest.fixture
def extension(monkeypatch, tmp_path):
    return exllamav3_stand_in.install(monkeypatch, tmp_path)


@pytest.fixture
def stand_in(extension, monkeypatch):
    monkeypatch.setattr(backend_module, "probe", lambda *_: None)  # it has tests of its own
    return Exllamav3Backend("cpu", torch.bfloat16)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def error_of(request):
    """The error of a product that `build` makes, in units of what its sums allow."""
    if request.param == "cpu":
        backend, limit = request.getfixturevalue("stand_in"), 2e-3
    elif extension_is_built():
        backend, limit = Exllamav3Backend("cuda", torch.bfloat16), 2e-2
    else:
        pytest.skip("needs exllamav3's extension")

    def measure(build, *batches):
        product = build(backend)
        results = [product(*(tensor.to(request.param) for tensor in inputs)) for inputs in batches]
        expected = [build(EXACT)(*inputs) for inputs in batches]
        return worst_row_error(torch.cat(results), torch.cat(expected)) / limit

    return measure


def kernels_of(product, *inputs):
    launches = []
    with intercept_launches(launches.append):
        product(*inputs)
    return {launch.name for launch in launches}


def test_linears(error_of):
    matrices = [
        replace(random_matrix("exl3", 200, 130, bits=2.5), bias=torch.randn(256).half()),
        random_matrix("exl3", 200, 256, bits=5, codebook="mcg"),
        random_matrix("exl3", 200, 3, bits=8, codebook="3inst"),
    ]
    batches = [(torch.randn(rows, 203).bfloat16()[:, 3:],) for rows in (1, 5, 128)]
    assert error_of(lambda backend: backend.linear(matrices), *batches) < 1
    assert error_of(lambda backend: backend.linear(matrices[:1]), *batches) < 1


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_AWKWARD_BYTES", range(4096, 1 << 20))
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 60_000)


def test_experts_share_slabs_and_nothing_else_stays(stand_in, small_slabs):
    routed = stand_in.expert_bank([random_expert(bits=4) for _ in range(5)], random_expert(), 10.0)._routed
    storages = {matrix.trellis.untyped_storage() for matrix in routed._matrices}
    assert sorted(storage.nbytes() for storage in storages) == [6 * 8192, 9 * 8192]
    assert all(matrix.trellis._base is None for matrix in routed._matrices)


@pytest.mark.parametrize("top_k", [3, 6])
def test_experts_beyond_the_scratch_and_the_limit(error_of, small_slabs, top_k):
    def expert():
        return random_expert(hidden=256, bits=2)._replace(down=random_matrix("exl3", 128, 256, bits=3))

    bank = ([expert() for _ in range(7)], random_expert(hidden=256, inner=384, bits=5), 10.0)
    batches = [
        (6 * torch.randn(rows, 256).bfloat16(), *random_choices(rows, 7, top_k)) for rows in (1, 90, 5)
    ]
    assert error_of(lambda backend: backend.expert_bank(iter(bank[0]), *bank[1:]), *batches) < 1


def test_a_broken_row_shows_and_spares_the_others(stand_in):
    bank = stand_in.expert_bank([random_expert()] * 2, random_expert(), 10.0)
    x = torch.randn(4, 128).bfloat16()
    x[1, 7], x[2, 0] = torch.nan, 1e6
    assert bank(x, *random_choices(4, 2, 2)).isnan().any(1).tolist() == [False, True, True, False]


def test_calls_replay_on_new_inputs(stand_in):
    linear = stand_in.linear([random_matrix("exl3", 128, 64)] * 2)
    bank = stand_in.expert_bank([random_expert() for _ in range(3)], random_expert(), 10.0)
    inputs, out = (torch.randn(5, 128), *random_choices(5, 3, 2)), torch.empty(5, 128)
    replay = record(lambda: out.copy_(bank(linear(inputs[0]), *inputs[1:])))
    for tensor, fresh in zip(inputs, (torch.randn(5, 128), *random_choices(5, 3, 2)), strict=True):
        tensor.copy_(fresh)
    replay()
    assert torch.equal(out, bank(linear(inputs[0]), *inputs[1:]))
    assert {launch.name for launch in replay.launches} == {"exl3_gemm", "exl3_moe_coop"}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda backend, matrix: backend.linear([matrix], wide_sums=True), "fp32 sums"),
        (lambda backend, matrix: backend.linear([matrix, random_matrix("fp8", 128, 8)]), "FP8"),
        (lambda backend, matrix: backend.linear([random_matrix("fp4", 128, 8)]), "FP4"),
        (lambda backend, matrix: backend.grouped_linear([matrix]), "grouped"),
        (lambda _, matrix: Exllamav3Backend("cpu", torch.float32).linear([matrix]), "float32"),
    ],
)
def test_other_linears_go_to_triton_and_say_so(stand_in, caplog, build, reason):
    kernels = kernels_of(build(stand_in, random_matrix("exl3", 128, 128)), torch.randn(2, 128))
    assert "exl3_product" in kernels
    assert "exl3_gemm" not in kernels
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("change", "limit", "reason"),
    [
        (lambda _: random_expert(bits=3), 10, "mixed"),
        (lambda _: random_expert(codebook="mcg"), 10, "mixed"),
        (lambda _: random_expert(inner=256), 10, "mixed"),
        (lambda _: random_expert(inner=100), 10, "padded"),
        (lambda _: random_expert("fp8"), 10, "FP8"),
        (lambda _: random_expert("fp4"), 10, "FP4"),
        (lambda expert: expert._replace(up=replace(expert.up, bias=expert.up.svh)), 10, "bias"),
        (lambda expert: expert, 2, "after the SiLU"),
    ],
)
def test_other_banks_go_whole_to_triton_and_say_so(stand_in, caplog, change, limit, reason):
    routed, shared = (
        [random_expert(), random_expert(), change(random_expert()), random_expert()],
        random_expert(),
    )
    bank = stand_in.expert_bank(iter(routed), shared, limit)
    assert "expert_product" in kernels_of(bank, torch.randn(2, 128), *random_choices(2, 4, 2))
    assert bank.nbytes == stand_in.triton.expert_bank(routed, shared, limit).nbytes
    assert reason in caplog.text


def test_loading_keeps_no_original(stand_in):
    originals = []

    def routed():
        for _ in range(4):
            assert sum(reference() is not None for reference in originals) <= 1
            expert = random_expert()
            originals.append(weakref.ref(expert.gate.trellis))
            yield expert

    bank = stand_in.expert_bank(routed(), random_expert(), 10.0)
    assert bank.nbytes > 15 * random_expert().gate.nbytes
    assert not any(reference() is not None for reference in originals)


@pytest.mark.parametrize("function", ["exl3_gemm", "exl3_moe_coop"])
def test_the_stand_in_has_the_installed_signature(function):
    try:
        sources = extension_module.extension_sources()
    except PackageNotFoundError:
        pytest.skip("needs exllamav3's sources: pip install --no-deps exllamav3")
    [declaration] = re.findall(
        rf" {function}\s*\((.*?)\)\s*{{", (sources / "quant" / f"{function}.cu").read_text(), re.S
    )
    parameters = list(inspect.signature(getattr(exllamav3_stand_in, function)).parameters)
    if extension_module.installed_version().startswith("1.6.") and function == "exl3_moe_coop":
        parameters.remove("act_limit2")
    assert [argument.split()[-1] for argument in declaration.split(",")] == parameters
    assert f'm.def("{function}", &{function},' in (sources / "bindings.cpp").read_text()


@pytest.fixture
def sources_alone(monkeypatch, tmp_path):
    """exllamav3 as PyPI has it. Gives the place where torch would leave a build."""
    exllamav3_stand_in.install(monkeypatch, tmp_path)
    for name in ("exllamav3", "exllamav3_ext"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(extension_module, "find_spec", lambda name: None)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    library = tmp_path / "builds/exllamav3_ext/exllamav3_ext.so"
    for path in (library, tmp_path / "exllamav3/exllamav3_ext/bindings.cpp"):
        path.parent.mkdir(parents=True)
    (tmp_path / "exllamav3/exllamav3_ext/bindings.cpp").touch()
    return library


def test_looking_for_a_build_starts_none(sources_alone):
    assert not extension_is_built()
    assert "exllamav3" not in sys.modules
    assert not any(sources_alone.parent.iterdir())


def test_a_broken_build_is_reported_and_a_stale_one_ignored(sources_alone, caplog):
    sources_alone.write_bytes(b"not a library")
    assert not extension_is_built()
    assert "can't be used" in caplog.text
    with pytest.raises(ValueError, match="can't be loaded"):
        Exllamav3Backend("cpu", torch.bfloat16)
    caplog.clear()
    os.utime(sources_alone, (0, 0))
    assert not extension_is_built()
    assert not caplog.text


@pytest.mark.parametrize(("version", "other"), [("1.6.5", "1.7.4"), ("1.7.4", "1.6.5")])
def test_each_series_gets_its_own_arguments(monkeypatch, tmp_path, version, other):
    exllamav3_stand_in.install(monkeypatch, tmp_path, version)
    assert built_exllamav3(torch.device("cpu"), torch.bfloat16).name == "exllamav3"
    left_over = sys.modules["exllamav3_ext"]
    exllamav3_stand_in.install(monkeypatch, tmp_path, other)
    monkeypatch.setitem(sys.modules, "exllamav3_ext", left_over)
    with pytest.raises(ValueError, match="exl3_moe_coop doesn't work on cpu"):
        Exllamav3Backend("cpu", torch.bfloat16)


@pytest.mark.parametrize("function", ["exl3_gemm", "exl3_moe_coop"])
def test_auto_passes_over_a_build_for_another_card(extension, caplog, function):
    def no_kernel(*args):
        raise RuntimeError("CUDA error: no kernel image is available")

    setattr(extension, function, no_kernel)
    assert built_exllamav3(torch.device("cpu"), torch.bfloat16) is None
    assert f"{function} doesn't work on cpu (CUDA error: no kernel image" in caplog.text


def test_a_kernel_that_is_wrong_at_one_row_count_is_caught(extension):
    def wrong_for_two(x, trellis, out, *rest):
        exllamav3_stand_in.exl3_gemm(x, trellis, out, *rest)
        out *= 1.1 if len(x) == 2 else 1

    extension.exl3_gemm = wrong_for_two
    with pytest.raises(ValueError, match=r"2 rows is off by 0\.1"):
        Exllamav3Backend("cpu", torch.bfloat16)


def test_a_triton_that_cannot_start_says_what_it_needs(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=no_compiler))
    monkeypatch.setattr("triton.runtime.driver", driver)
    with pytest.raises(ValueError, match="a C compiler and Python's headers"):
        _start_driver()


def test_only_a_known_series_is_used(stand_in, monkeypatch, tmp_path):
    assert extension_is_built()
    exllamav3_stand_in.install(monkeypatch, tmp_path, "1.60.0")
    assert not extension_is_built()
    with pytest.raises(ValueError, match=r"1\.60\.0 is installed"):
        Exllamav3Backend("cpu", torch.bfloat16)

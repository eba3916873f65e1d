import os
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import pytest
import torch

from dspark.exl3.backends.native import NativeBackend
from dspark.exl3.backends.native import tiers as tiers_module
from dspark.tools.bench.matmul import common, peer
from support.commands import run, run_json


@pytest.fixture(autouse=True)
def _small_expert(monkeypatch):
    monkeypatch.setattr(common, "Plan", partial(common.Plan, hidden=512, inner=256, row_counts=(5,)))


@pytest.fixture
def _without_the_peer(monkeypatch):
    def missing(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(peer, "distribution", missing)
    peer._build.cache_clear()
    peer._load.cache_clear()


QUICK = ("bench", "matmul", "--rounds", 1, "--rotate-mib", 1)


@pytest.mark.usefixtures("_without_the_peer")
def test_without_the_peer_the_report_says_so_and_still_measures():
    threads = torch.get_num_threads()
    report = run_json(*QUICK, "--device", "cpu")
    assert any("exllamav3's CPU kernel was left out" in note for note in report["notes"])
    native = [result for result in report["results"] if result["kernel"].startswith("native-")]
    assert {(r["bits"], r["dtype"]) for r in native} == {
        (k, d) for k in (2, 5) for d in ("float32", "bfloat16")
    }
    for result in native:
        assert 0 < result["error"] < (1e-5 if result["dtype"] == "float32" else 2e-3)
        assert result["ms"] > 0
        assert result["vs_peer"] is None
    assert torch.get_num_threads() == threads
    defaults = [(r["kernel"], r["dtype"]) for r in report["results"] if r["default"]]
    assert defaults == [(NativeBackend(torch.bfloat16).name, "bfloat16")] * 2


@pytest.mark.usefixtures("_without_the_peer")
def test_the_report_names_the_tiers_that_the_processor_lacks(monkeypatch):
    for tier in ("avx2", "avx512"):
        monkeypatch.delitem(tiers_module.TIERS, tier, raising=False)
    notes = run_json(*QUICK, "--device", "cpu")["notes"]
    assert "This processor lacks the instructions for native-avx2, native-avx512." in notes


@pytest.mark.usefixtures("_without_the_peer")
def test_the_table_names_each_case_and_says_when_one_core_is_all_there_is(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    output = run(*QUICK, "--device", "cpu").stdout
    for text in ("K2, 5 rows", "K5, 5 rows", "native-", "(default)", "torch dense", "only one core"):
        assert text in output


@pytest.mark.slow
def test_the_peer_computes_the_same_expert_on_every_tier():
    try:
        tiers = peer.available_tiers()
    except peer.PeerUnavailable as reason:
        pytest.skip(f"exllamav3's CPU kernel: {reason}")
    results = run_json(*QUICK, "--device", "cpu")["results"]
    peers = [result for result in results if result["kernel"].startswith("exllamav3")]
    assert len(peers) == 2 * len(tiers)
    assert all(result["error"] < 0.03 for result in peers)  # a wrong repacking would give about 1.4
    for result in results:
        if result["kernel"] == "native-avx2":
            rivals = [p for p in peers if p["bits"] == result["bits"] and "avx2" in p["kernel"]]
            assert result["vs_peer"] == min(rival["ms"] for rival in rivals) / result["ms"]
        if result["kernel"].startswith("native-avx"):
            assert result["peer"]["version"] == version("exllamav3").split("+")[0]


@pytest.mark.gpu
def test_replayed_products_are_accurate_on_a_card():
    results = run_json(*QUICK, "--device", "cuda")["results"]
    assert {"triton", "torch dense"} <= {result["kernel"] for result in results}
    assert all(result["error"] < 2e-2 and result["ms"] > 0 for result in results)

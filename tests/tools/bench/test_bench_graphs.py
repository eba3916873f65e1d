import pytest

from dspark.drafter.checks.synthetic import V41_TINY, SyntheticWeights
from support.commands import run, run_json

QUICK = [
    "bench",
    "graphs",
    "--synthetic",
    "tiny",
    "--seconds",
    "0",
    "--batch-sizes",
    "1,2",
    "--insert-rows",
    "8",
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_key_is_measured(device):
    results = run_json(*QUICK, "--n-outs", "5", "--device", device)
    keys = {(key["batch"], key["insert_rows"]): key for key in results["keys"]}
    assert list(keys) == [(0, 8), (1, 0), (1, 6), (2, 0), (2, 12)]
    assert all(0 < key["replay_ms"]["p50"] <= key["replay_ms"]["p99"] for key in keys.values())
    insert, draft, both = keys[0, 8], keys[1, 0], keys[1, 6]
    assert both["launches"] == insert["launches"] + draft["launches"]
    assert set(both["component_ms"]) == {*insert["component_ms"], *draft["component_ms"]}
    assert {"experts", "head", "markov", "wo_a", "attention"} < set(draft["component_ms"])
    weights = SyntheticWeights(V41_TINY)
    stored = sum(
        weights.matrix_outline(name).nbytes
        for name in ["mtp.0.main_proj", "mtp.0.attn.wkv", "mtp.1.attn.wkv"]
    )
    assert insert["bytes_read"] == pytest.approx(stored, rel=0.15)
    assert {"batch 2 / batch 1", "position 300,000 / position 300"} <= set(results["ratios"])


@pytest.mark.parametrize(("name", "component"), [("tiny-v4", "experts"), ("tiny-dense", "mlp")])
def test_the_other_families_are_measured(name, component):
    results = run_json(*QUICK, "--synthetic", name, "--window", "200", "--context", "150", "--device", "cpu")
    assert {component, "attention", "markov", "head"} < set(results["keys"][-1]["component_ms"])
    assert results["context_rows"] == (150 if name == "tiny-dense" else 16)
    for ratio in ("200 context rows / 128", "pages / rings, batch 2"):
        assert (ratio in results["ratios"]) == (name == "tiny-dense")


def test_tables_and_a_plot(tmp_path):
    output = run(*QUICK, "--device", "cpu", "--plot", tmp_path / "graphs.svg").stdout
    assert all(text in output for text in ("round 2/5/4", "insert 8", "windows", "matmul kernels"))
    assert "round 2/5/5" in (tmp_path / "graphs.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["demo"], "not both"),
        (["--synthetic", "v9"], "must be one of v41, "),
        (["--plot", "graphs.txt"], "--plot must end in"),
        (["--batch-sizes", "one"], "--batch-sizes"),
        (["--batch-sizes", "257"], "--batch-sizes takes positive integers up to 256"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(ValueError, match=message):
        run(*QUICK, *options)

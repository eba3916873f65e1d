"""`dspark calibrate`, on drafters whose distortion is known."""

import json

import numpy as np
import pytest

from dspark.client import Client
from dspark.engines import AcceptanceLog, Shadow
from dspark.server.calibration import Calibration, read_calibration
from support.commands import run, run_json
from support.fake_drafter import FakeDrafter, Sequence
from support.sidecar import PATIENCE, ThreadSidecar
from support.synthetic_logs import IDENTITY, drawn_rounds, run_line, sigmoid, write_log

TEMPERATURES, BIASES = np.array([2.0, 0.7, 1.4]), np.array([-0.8, -0.5, 0.4])


def distorted(logits):
    """The drafter's own logits, which TEMPERATURES and BIASES put right."""
    return (logits - BIASES) * TEMPERATURES


def drawn(requests=100, serve=lambda logits: sigmoid(distorted(logits)), seed=0):
    return drawn_rounds(requests, 100, serve=serve, seed=seed)


@pytest.fixture
def fit(tmp_path):
    def fit(lines, *options):
        return run_json("calibrate", write_log(tmp_path / "log", lines), "--out", tmp_path / "out", *options)

    return fit


def test_a_fit_finds_the_distortion_and_holds_on_another_log(fit, tmp_path):
    found = fit([run_line(), *drawn()])
    assert found["temperatures"] == pytest.approx(TEMPERATURES, rel=0.12)
    assert found["biases"] == pytest.approx(BIASES, abs=0.15)
    assert read_calibration(tmp_path / "out").drafter == IDENTITY
    other = write_log(tmp_path / "other", [run_line(), *drawn(seed=1)])
    report = run_json("report", other, "--calibration", tmp_path / "out")
    assert min(row["error"] for row in report["calibration"]) > 0.06
    assert max(row["error"] for row in report["calibration_with_file"]) < 0.02


def test_temperatures_alone_undo_a_scale_but_not_a_shift(fit):
    scaled = fit([run_line(), *drawn(serve=lambda logits: sigmoid(logits * TEMPERATURES))], "--no-bias")
    assert scaled["temperatures"] == pytest.approx(TEMPERATURES, rel=0.15)
    assert scaled["biases"] == [0, 0, 0]
    shifted = [run_line(), *drawn(30, lambda logits: sigmoid(logits + 1.5))]
    errors = [fit(shifted, option)["by_position"][0]["error_after"] for option in ("--no-bias", "--bias")]
    assert errors[0] > 0.05 > 0.03 > errors[1]


def test_a_log_taken_under_a_calibration_gives_the_same_fit(fit):
    served = run_line(calibration=[1.5, 0.8], calibration_biases=[0.5, -1])
    lines = drawn(10, lambda logits: sigmoid(distorted(logits) / [1.5, 0.8, 1] + [0.5, -1, 0]))
    again, first = fit([run_line(drafter=None), served, *lines]), fit([run_line(), *drawn(10)])
    for name in ("temperatures", "biases"):
        assert again[name] == pytest.approx(first[name], abs=0.002)


def test_a_rotated_log_given_newest_first_is_not_fitted_on_the_wrong_confidences(fit, tmp_path):
    served = run_line(calibration=[1.5], calibration_biases=[0.5])
    with pytest.raises(ValueError, match="oldest first"):
        fit([*drawn(3, seed=1), served, *drawn(3)])
    assert "unknown_runs" in [each["code"] for each in run_json("report", tmp_path / "log")["warnings"]]
    assert fit([*drawn(3, seed=1), served, *drawn(3)], "--drafter", IDENTITY)["rounds"] == 300


def test_a_long_log_is_sampled_from_end_to_end(fit, monkeypatch):
    monkeypatch.setattr("dspark.tools.reporting.fit.SAMPLE_ROUNDS", 2000)
    monkeypatch.setattr("dspark.tools.reporting.rounds._BATCH_ROUNDS", 500)
    found = fit([run_line(), *drawn_rounds(30, 100, block=1), *drawn_rounds(30, 100, block=2, seed=1)])
    assert [row["drafts"] for row in found["by_position"]] == [2000, pytest.approx(1000, abs=80)]


@pytest.mark.parametrize("confidence", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("mean", [-30, 0, 30])
def test_useless_confidences_still_give_a_file_that_helps(fit, tmp_path, confidence, mean):
    found = fit([run_line(), *drawn_rounds(5, 100, mean=mean, serve=lambda logits: logits * 0 + confidence)])
    assert len(read_calibration(tmp_path / "out").temperatures) == 3
    assert max(row["error_after"] for row in found["by_position"]) < 0.03


@pytest.mark.parametrize(
    ("first", "requests", "cause"),
    [
        ([run_line()], 1, "at least 200 scored rounds"),
        ([], 3, "lacks its first line"),
        ([run_line(drafter=None)], 3, "do not name their drafter"),
        ([run_line(calibration=[2.0])], 3, "not its biases"),
        ([run_line(), run_line(run="s", drafter="beef"), *drawn_rounds(1, run="s")], 3, "--drafter"),
    ],
)
def test_an_unfit_log_leaves_the_old_file(fit, tmp_path, first, requests, cause):
    (tmp_path / "out").write_text(old := '{"format_version": 1, "drafter": "old", "temperatures": [1]}')
    with pytest.raises(ValueError, match=cause):
        fit([*first, *drawn(requests)])
    assert (tmp_path / "out").read_text() == old


def test_a_calibration_is_for_one_drafter_and_never_replaces_a_log(tmp_path):
    log, out = write_log(tmp_path / "log", [run_line(), *drawn(3)]), tmp_path / "out"
    assert "rough" in run("calibrate", log, "--out", out).stdout
    assert "With file" in " ".join(run("report", log, "--calibration", out).stdout.split())
    out.write_text(json.dumps(json.loads(out.read_text()) | {"drafter": "beef"}))
    with pytest.raises(ValueError, match="fitted for drafter 'beef'"):
        run("report", log, "--calibration", out)
    with pytest.raises(ValueError, match="not a calibration file"):
        run("calibrate", log, "--out", log)


def test_shadow_modes_own_log_of_a_calibrated_server_can_be_undone(tmp_path):
    def shadowed(name, **options):
        with (
            ThreadSidecar(FakeDrafter(), **options) as sidecar,
            Client(sidecar.endpoint, PATIENCE) as client,
            AcceptanceLog(tmp_path / name) as log,
            Shadow(client, log, wait=True) as shadow,
        ):
            shadow.start("test")
            sequence = Sequence("a")
            for _ in range(20):
                shadow.observe([sequence.next(1)])
        report = run_json("report", tmp_path / name, "--calibration", tmp_path / "tried")
        return [[row["predicted"] for row in report[key]] for key in ("calibration", "calibration_with_file")]

    for name, stored in (("served", ((1.5, 0.8), (0.5, -1))), ("tried", ((2,), (1,)))):
        (tmp_path / name).write_text(json.dumps(Calibration(IDENTITY, *stored).to_json()))
    plain, calibrated = shadowed("plain"), shadowed("calibrated", calibration=tmp_path / "served")
    assert calibrated[0] != pytest.approx(plain[0], rel=0.01)
    assert calibrated[1] == pytest.approx(plain[1], rel=1e-4)


def test_one_drafters_weights_under_two_configs_are_told_apart(fit, tmp_path):
    other = [line | {"run": "other"} for line in (run_line(fingerprint="bb"), *drawn(3, seed=1))]
    lines = [run_line(fingerprint="aa"), *drawn(3), *other]
    with pytest.raises(ValueError, match="several configs or KV formats"):
        fit(lines)
    assert "mixed_models" in [each["code"] for each in run_json("report", tmp_path / "log")["warnings"]]
    assert fit(lines, "--drafter", "b")["rounds"] == 300
    assert read_calibration(tmp_path / "out").fingerprint == "bb"
    with pytest.raises(ValueError, match="another config or KV format"):
        run_json("report", tmp_path / "log", "--calibration", tmp_path / "out")

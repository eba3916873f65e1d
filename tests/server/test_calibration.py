"""A calibration file, as the server reads and applies it."""

import json
import math

import pytest

from dspark.client import Client, Step
from dspark.server import Server
from dspark.server.calibration import calibrate, read_calibration
from support.fake_drafter import PROGRAM, WIDTH, FakeDrafter, random_taps
from support.sidecar import ANY_PORT, PATIENCE, ProcessSidecar, ThreadSidecar

STORED = {"format_version": 1, "drafter": "f00d", "temperatures": [2, 0.5, 1], "biases": [0, -1, 0.25]}


def write(folder, encoding="utf-8", **changes):
    path = folder / "calibration.json"
    path.write_text(json.dumps(STORED | changes, indent=1), encoding, newline="\r\n")
    return path


def first_draft(sidecar):
    with Client(sidecar.endpoint, PATIENCE) as client:
        [draft] = client.step([Step("a", random_taps(3), 0, 7)])
        return draft, client.info


def test_only_the_confidences_change_and_the_handshake_says_how(tmp_path):
    with ThreadSidecar(FakeDrafter()) as sidecar:
        raw, info = first_draft(sidecar)
    assert (info.calibration, info.calibration_biases) == (None, None)
    with ProcessSidecar(WIDTH, "--calibration", write(tmp_path), program=PROGRAM) as sidecar:
        draft, info = first_draft(sidecar)
    assert (info.calibration, info.calibration_biases) == ((2, 0.5, 1), (0, -1, 0.25))
    assert (draft.ids, draft.margins) == (raw.ids, raw.margins)
    logits = [math.log(chance / (1 - chance)) for chance in raw.confidences]
    expected = [logits[0] / 2, logits[1] * 2 - 1, logits[2] + 0.25, *logits[3:]]
    assert draft.confidences == pytest.approx([1 / (1 + math.exp(-logit)) for logit in expected])


@pytest.mark.parametrize("temperature", [0.05, 20])
@pytest.mark.parametrize("bias", [-10, 10])
def test_extreme_confidences_stay_in_order(temperature, bias):
    confidences = [0.0, 1e-45, 0.5, 1 - 2**-24, 1.0]
    calibrate(confidences, [temperature] * 5, [bias] * 5)
    assert confidences == sorted(confidences)
    assert (confidences[0], confidences[-1]) == (0, 1)


def test_an_editors_copy_reads_the_same_or_is_explained(tmp_path):
    assert read_calibration(write(tmp_path, "utf-8-sig", note="mine")) == read_calibration(write(tmp_path))
    (tmp_path / "latin").write_bytes(b'{"note": "caf\xe9"}')
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_calibration(tmp_path / "latin")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"drafter": "beef"}, "fitted for drafter 'beef', not for 'f00d'"),
        ({"drafter": None}, r"\$.drafter"),
        ({"format_version": 2}, "version 2, and this release reads 1"),
        ({"format_version": None}, "not a calibration file"),
        ({"temperatures": []}, "temperatures"),
        ({"temperatures": [1, 0, 1]}, "temperatures"),
        ({"temperatures": [1, math.nan, 1]}, "temperatures"),
        ({"temperatures": [1, True, "1"]}, "temperatures"),
        ({"biases": [0]}, "for each temperature"),
        ({"biases": [0, 0, 11]}, "biases"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        Server(FakeDrafter(), ANY_PORT, calibration=write(tmp_path, **changes))

"""The fingerprint tells apart drafters that share their weights."""

import json
from dataclasses import dataclass, replace

import pytest

from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import DENSE_TINY, V41_TINY
from dspark.drafter.families.deepseek.config import DeepSeekConfig
from dspark.drafter.model.fingerprint import fingerprint
from dspark.server import Server
from dspark.server.calibration import Calibration
from support.checkpoints import DEEPSPEC, FULL_DENSE, tiny_tensors, write_checkpoint
from support.sidecar import ANY_PORT


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("v41"), tiny_tensors())


@pytest.fixture
def dense(tmp_path):
    write_checkpoint(tmp_path, tiny_tensors(FULL_DENSE), FULL_DENSE)

    def info(keys, **options):
        (tmp_path / "config.json").write_text(json.dumps(DEEPSPEC | keys))
        return Drafter.load(tmp_path, **options).info

    return info


def test_other_maths_change_it_and_leave_the_identity(dense, v41):
    rope = DEEPSPEC["rope_parameters"]
    changes = [
        {},
        {"rope_parameters": rope | {"rope_theta": rope["rope_theta"] + 1}},
        {"rope_parameters": rope | {"rope_type": "linear", "factor": 2}},
        {"rms_norm_eps": 1e-3},
        {"mask_token_id": 4},
        {"target_layer_ids": [0, 2, 1]},
    ]
    formats = [Drafter.load(v41, kv_format=name).info for name in ("none", "v4", "v41")]
    for infos in ([dense(keys) for keys in changes], formats):
        assert len({info.identity for info in infos}) == 1
        assert len({info.fingerprint for info in infos}) == len(infos)


def test_settings_and_spellings_leave_it(dense):
    theta = DEEPSPEC["rope_parameters"]["rope_theta"]
    infos = [
        dense({}),
        dense({}, window=7, slots=2, max_model_len=100, dtype="bfloat16"),
        dense(
            {"rope_parameters": None, "rope_theta": int(theta), "num_target_layers": None, "use_cache": True}
        ),
    ]
    assert len({info.fingerprint for info in infos}) == 1


def test_a_new_field_at_its_default_leaves_it():
    @dataclass(frozen=True, kw_only=True)
    class Later(DeepSeekConfig):
        gain: float = 1.0

    later = Later(**vars(V41_TINY))
    configs = V41_TINY, later, replace(later, gain=2.0), DENSE_TINY
    today, tomorrow, *others = (fingerprint("f00d", config, "none") for config in configs)
    assert today == tomorrow
    assert len({today, *others}) == 3


def test_a_calibration_follows_it_unless_it_has_none(v41, tmp_path):
    fitted, other = (Drafter.load(v41, kv_format=name) for name in ("v4", "none"))
    path = tmp_path / "calibration.json"

    def serve(drafter, **stored):
        path.write_text(json.dumps(Calibration(fitted.info.identity, (2,), (0,), **stored).to_json()))
        with Server(drafter, ANY_PORT, calibration=path) as server:
            return server.info.calibration, server.info.fingerprint

    assert serve(other) == ((2,), other.info.fingerprint)
    assert serve(fitted, fingerprint=fitted.info.fingerprint) == ((2,), fitted.info.fingerprint)
    with pytest.raises(ValueError, match="another config or KV format"):
        serve(other, fingerprint=fitted.info.fingerprint)

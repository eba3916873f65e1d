"""The Compose file as Compose reads it."""

import json
from pathlib import Path

import pytest

from dspark.engines.vllm.setup import Options
from support.deployment import DEPLOY, output_of, program, serve_options, speculator_options


def read_services(**variables):
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    return json.loads(output_of(*command, env=variables))["services"]


@pytest.fixture(scope="module")
def services():
    return read_services(MODEL="owner/target", CHECKPOINT="demo")


def test_the_engine_reaches_the_sidecar_by_a_socket_file_in_a_shared_volume(services):
    [bind] = serve_options(services["sidecar"]["command"])["bind"]
    assert Options.parse(speculator_options(services["vllm"]["command"])).endpoint == bind
    folder = str(Path(bind.removeprefix("ipc://")).parent)
    for service in services.values():
        assert [each["source"] for each in service["volumes"] if each["target"] == folder] == ["socket"]


def test_each_has_its_own_card_and_publishes_only_on_loopback(services):
    cards = [
        each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in services.values()
    ]
    assert sorted(cards) == [["0"], ["1"]]
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {"127.0.0.1"}
    assert all(
        Path(each["build"]["context"], each["build"]["dockerfile"]).is_file() for each in services.values()
    )


def test_a_folder_of_models_is_mounted_read_only():
    for service in read_services(MODEL="/models/a", CHECKPOINT="/models/b", MODELS="/srv/models").values():
        [mount] = [each for each in service["volumes"] if each["target"] == "/models"]
        assert (mount["type"], mount["source"], mount["read_only"]) == ("bind", "/srv/models", True)


def test_a_missing_checkpoint_is_named():
    with pytest.raises(AssertionError, match="CHECKPOINT is missing"):
        read_services(MODEL="owner/target")

"""Registration, options and the first handshake."""

import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from dspark.engines.vllm import entry, register
from dspark.engines.vllm.setup import Options, negotiate
from dspark.protocol.keys import write_key_pair
from support.fake_drafter import BLOCK, FakeDrafter
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint
from support.vllm_replay import SHAPE

REGISTRY = "vllm.v1.worker.gpu.spec_decode.speculator_config"


@pytest.fixture
def install_vllm(monkeypatch):
    """Stands in for a release's version and registry. Returns what gets registered."""

    def install(version, *, has_registry=True):
        methods = {}
        registry = SimpleNamespace(register_speculative_method=methods.__setitem__)
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
        monkeypatch.setitem(sys.modules, REGISTRY, registry if has_registry else None)
        monkeypatch.delenv("DSPARK_ALLOW_UNTESTED_VLLM", raising=False)
        return methods

    return install


def test_the_entry_point_loads_nothing_heavy():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    name = project["entry-points"]["vllm.general_plugins"]["dspark"]
    assert resolve_name(name) is register
    script = f"import sys, {name.partition(':')[0]}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"torch", "numpy", "zmq", "dspark.client"} & set(loaded)


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0rc1", "0.350.0", "1.35.0", "dev"])
def test_another_release_is_silent_until_the_method_is_selected(install_vllm, caplog, version):
    methods = install_vllm(version)
    register()
    assert not caplog.text
    with pytest.raises(
        ValueError, match=f"needs vLLM 0.35, and this vLLM's version is {version}. Set DSPARK_"
    ):
        resolve_name(methods["dspark_sidecar"])


@pytest.mark.parametrize(("version", "override"), [("0.35.1.dev3+cu130", "0"), ("0.36.0", "1")])
def test_an_accepted_release_whose_interface_has_moved_is_named(install_vllm, monkeypatch, version, override):
    install_vllm(version)
    monkeypatch.setenv("DSPARK_ALLOW_UNTESTED_VLLM", override)
    with pytest.raises(ValueError, match=r"needs vLLM 0\.35.*cannot import name 'SpeculatorConfig'"):
        _ = entry.SidecarConfig


def test_a_release_without_the_interface_gets_a_warning_and_no_exception(install_vllm, caplog):
    install_vllm("0.32.0", has_registry=False)
    register()
    assert "needs vLLM 0.35, and this vLLM's version is 0.32.0" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"endpoints": "x"}, "has no 'endpoints'; its keys are endpoint, timeout"),
        ({"endpoint": 5599}, "endpoint in speculator_options must be a string or a list"),
        ({"timeout": "50ms"}, "timeout in speculator_options must be a positive number"),
        ({"timeout": True}, "positive number"),
        ({"startup_timeout": 0}, "startup_timeout in speculator_options must be a positive"),
        ({"server_key": 1}, "key file's path"),
        ({"endpoint": []}, "at least one endpoint"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        negotiate(Options.parse(given), SHAPE, None)


def test_the_handshake_gives_the_layers_in_vllms_order_and_the_block():
    drafter = FakeDrafter()
    drafter.info.tap_layers = (2, 0)
    with ThreadSidecar(drafter) as sidecar, ipc_endpoint() as absent:
        options = Options.parse({"endpoint": [absent, sidecar.endpoint], "timeout": None})
        plan = negotiate(options, SHAPE, None)
        assert (plan.layers, plan.num_drafts) == ((0, 2), BLOCK)
        assert negotiate(options, SHAPE, 2).num_drafts == 2


@pytest.mark.parametrize(
    ("shape", "num_drafts", "message"),
    [
        (replace(SHAPE, vocab_size=999), None, "does not fit this target.*vocabulary size of 1000"),
        (SHAPE, BLOCK + 1, "num_speculative_tokens is 6, and the sidecar drafts 5"),
    ],
)
def test_a_drafter_that_cannot_serve_the_engine_is_refused(shape, num_drafts, message):
    with ThreadSidecar(FakeDrafter()) as sidecar, pytest.raises(ValueError, match=message):
        negotiate(Options(endpoint=sidecar.endpoint), shape, num_drafts)


def test_without_a_sidecar_the_start_fails_with_the_reason():
    with ipc_endpoint() as absent, pytest.raises(TimeoutError, match="which layers to tap; startup_timeout"):
        negotiate(Options(endpoint=absent, startup_timeout=0.05), SHAPE, None)


def test_keys_reach_the_client(tmp_path):
    (server, server_secret), (client, client_secret) = (write_key_pair(tmp_path / name) for name in "ab")
    with ThreadSidecar(FakeDrafter(), key=server_secret, allow=[client]) as sidecar:
        keys = {"server_key": str(server), "client_key": str(client_secret)}
        options = Options.parse({"endpoint": sidecar.endpoint, "startup_timeout": PATIENCE, **keys})
        assert negotiate(options, SHAPE, None).num_drafts == BLOCK

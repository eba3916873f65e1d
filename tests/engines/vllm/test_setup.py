"""Registration, options and the first handshake."""

import json
import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from inspect import Parameter, Signature
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.engines.vllm import entry, interface, register
from dspark.engines.vllm.handshake import negotiate, read_outline, saved_path
from dspark.engines.vllm.setup import Options
from dspark.protocol.keys import write_key_pair
from dspark.tools.commands import stats
from dspark.tools.inspection import describe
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


@pytest.mark.parametrize(
    ("version", "override", "message"),
    [
        ("0.34.2", "0", "Upgrade vLLM, or set DSPARK_"),
        ("0.34.2", "1", "That lacks .*:SpeculatorConfig"),
        ("0.36.1.dev3+cu130", "0", "cannot import name"),
        ("0.37.0rc1", "0", "That lacks .*:BaseSpeculator"),
        ("dev", "0", "That lacks"),
    ],
)
def test_a_release_that_cannot_work_is_silent_until_the_method_is_selected(
    install_vllm, monkeypatch, caplog, version, override, message
):
    methods = install_vllm(version)
    monkeypatch.setenv("DSPARK_ALLOW_UNTESTED_VLLM", override)
    register()
    assert not caplog.text
    with pytest.raises(ValueError, match=f"this is vLLM {re.escape(version)}.*{message}"):
        resolve_name(methods["dspark_sidecar"])


def test_a_changed_interface_is_refused_by_what_is_missing(install_vllm, monkeypatch):
    def install(arguments, without="", **more):
        modules = {}
        for name, members in interface.MEMBERS.items():
            module, _, title = name.partition(":")
            kind = type(title, (), dict.fromkeys(set(members.split()) - {without}))
            if title == "BaseSpeculator":
                kind.propose = lambda: None
                kind.propose.__signature__ = Signature(
                    [Parameter(each, Parameter.POSITIONAL_ONLY) for each in arguments]
                )
                kind.__abstractmethods__ = frozenset({"propose", *more})
            monkeypatch.setitem(sys.modules, module, modules.setdefault(module, SimpleNamespace()))
            setattr(modules[module], title, kind)

    install_vllm("0.37.0")
    install(arguments := [*interface.IN_ORDER, "something_new", *interface.BY_NAME])
    assert interface.missing_parts() == []
    install([*arguments[:6], "another", *arguments[6:-1]], "prefill_len_np", reload=None)
    with pytest.raises(ValueError, match="That lacks") as refusal:
        _ = entry.SidecarConfig
    assert str(refusal.value).partition("lacks ")[2].split("; ") == [
        "num_sampled as argument 6 of BaseSpeculator.propose",
        "the argument num_speculative_tokens of BaseSpeculator.propose",
        "a default for BaseSpeculator.reload",
        "InputBatch.prefill_len_np",
    ]


def test_a_release_without_the_interface_gets_a_warning_and_no_exception(install_vllm, caplog):
    install_vllm("0.32.0", has_registry=False)
    register()
    assert "tested with vLLM 0.35 and 0.36, and this is vLLM 0.32.0" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"endpoints": "x"}, "has no 'endpoints'; its keys are endpoint, timeout"),
        ({"endpoint": 5599}, "endpoint in speculator_options must be a string or a list"),
        ({"timeout": "50ms"}, "timeout in speculator_options must be a positive number"),
        ({"timeout": True}, "positive number"),
        ({"startup_timeout": 0}, "startup_timeout in speculator_options must be a positive"),
        ({"server_key": 1}, "key file's path"),
        ({"metrics": True}, "metrics in speculator_options must be a port"),
        ({"metrics": 70000}, "bad metrics address"),
        ({"drafter": "absent.json"}, "cannot read the drafter.s description absent.json: No such file"),
        ({"endpoint": []}, "at least one endpoint"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises((ValueError, OSError), match=message):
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


def test_a_saved_handshake_serves_only_when_no_sidecar_answers(tmp_path, caplog):
    drafter = FakeDrafter()
    with ThreadSidecar(drafter) as sidecar:
        options = Options(endpoint=sidecar.endpoint)
        saved = saved_path(tmp_path, "model", options)
        assert negotiate(options, SHAPE, None, saved).layers == (1, 2)
        drafter.info.tap_layers = (0, 1)
        sidecar.restart()
        live = negotiate(options, SHAPE, None, saved)
    hasty = replace(options, startup_timeout=0.01)
    assert negotiate(hasty, SHAPE, None, saved_path(tmp_path, "model", hasty)) == live
    assert "Starting without it, with the layers [0, 1]" in caplog.text
    with pytest.raises(ValueError, match="does not fit"):
        negotiate(hasty, replace(SHAPE, hidden_size=8), None, saved)
    with pytest.raises(TimeoutError):
        negotiate(hasty, SHAPE, None, saved_path(tmp_path, "another model", hasty))


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    with ThreadSidecar(FakeDrafter()) as sidecar:
        assert negotiate(Options(endpoint=sidecar.endpoint), SHAPE, None, tmp_path / "file" / "saved").layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_output_of_stats_stands_in_for_the_sidecar_and_is_held_to_it(tmp_path, capsys, encoding):
    drafter, path = FakeDrafter(), tmp_path / "drafter.json"
    with ThreadSidecar(drafter) as sidecar:
        live = negotiate(Options(endpoint=sidecar.endpoint), SHAPE, None)
        stats.command([sidecar.endpoint], as_json=True)
        path.write_text(capsys.readouterr().out, encoding)
        options = Options(endpoint=sidecar.endpoint, drafter=str(path), startup_timeout=PATIENCE)
        drafter.info.tap_layers = (0, 1)
        sidecar.restart()
        with pytest.raises(ValueError, match=r"taps layers \[0, 1\]"):
            negotiate(options, SHAPE, None)
    assert negotiate(replace(options, startup_timeout=0.01), SHAPE, None) == live


def test_the_output_of_inspect_describes_a_drafter_and_its_raw_config_is_refused(tmp_path):
    checkpoint = Path(__file__).parents[2] / "golden" / "qwen3"
    config = next(checkpoint.rglob("config.json"))
    facts = describe(Checkpoint(config.parent, headers_only=True), 1, None, "float32")
    (tmp_path / "facts").write_text(json.dumps(facts))
    assert read_outline(tmp_path / "facts").tap_layers == tuple(facts["tap_layers"])
    with pytest.raises(ValueError, match="output of `dspark inspect CHECKPOINT --json`"):
        read_outline(config)


def test_each_data_parallel_rank_has_its_own_metrics_port():
    given = (9400, "[::1]:9400", 0)
    found = [Options(metrics=each).metrics_address(2) for each in given]
    assert found == ["127.0.0.1:9402", "[::1]:9402", "127.0.0.1:0"]


def test_keys_reach_the_client(tmp_path):
    (server, server_secret), (client, client_secret) = (write_key_pair(tmp_path / name) for name in "ab")
    with ThreadSidecar(FakeDrafter(), key=server_secret, allow=[client]) as sidecar:
        keys = {"server_key": str(server), "client_key": str(client_secret)}
        options = Options.parse({"endpoint": sidecar.endpoint, "startup_timeout": PATIENCE, **keys})
        assert negotiate(options, SHAPE, None).num_drafts == BLOCK

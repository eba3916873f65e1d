"""What the exllamav3 adapter and the TabbyAPI launcher do before they need exllamav3."""

import json
import subprocess
import sys

import pytest

from dspark.engines.exllamav3 import tabby, with_sidecar

MAIN = """
import asyncio, json, os, sys

async def entrypoint_async():
    from backends.exllamav3 import model
    await model.ExllamaV3Container.create(**json.loads(os.environ.get("CONFIG", "{}")))
    targets = [type("Model", (), {"caps": caps}) for caps in ({}, {"recurrent_states": True})]
    caches = [model.Cache(target, max_history=0) for target in targets]
    print(json.dumps([sys.argv[1:], os.getcwd(), caches]))

def entrypoint():
    assert not {"torch", "exllamav3", "backends"} & set(sys.modules)
    asyncio.run(entrypoint_async())
"""
BACKEND = """
AsyncGenerator, Cache = None, lambda model, max_history: max_history

class ExllamaV3Container:
    @classmethod
    async def create(cls, **settings):
        return type("Made", (cls,), settings)()
"""


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "backends/exllamav3").mkdir(parents=True)
    (tmp_path / "main.py").write_text(MAIN)
    (tmp_path / "backends/exllamav3/model.py").write_text(BACKEND)
    return tmp_path


def launch(*arguments):
    return subprocess.run([sys.executable, "-m", tabby.__name__, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("sidecar", "settings", "message"),
    [
        (5599, {}, "must be an endpoint or a dictionary"),
        ({"endpoints": "x"}, {}, "sidecar has no 'endpoints'; its keys are endpoint"),
        ({"threshold": 2}, {}, "threshold in sidecar must be a chance from 0 to 1"),
        ({"shadow": "a", "log": "b"}, {}, "sidecar takes shadow or log, not both"),
        ({}, {"ngram_match_min": 2}, "takes no ngram_match_min"),
        ({}, {"draft_model": object()}, "takes no draft_model"),
        ({}, {"num_draft_tokens": 0}, "num_draft_tokens must be"),
    ],
)
def test_bad_options_are_named(sidecar, settings, message):
    with pytest.raises(ValueError, match=message):
        with_sidecar(None, None, None, None, sidecar, **settings)


def test_the_launcher_leaves_torch_and_its_other_arguments_to_tabbyapi(checkout):
    result = launch(checkout, "--port", "5001", "--sidecar-drafts", "3", "--config", "mine.yml")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [["--port", "5001", "--config", "mine.yml"], str(checkout), [0, 3]]


@pytest.mark.parametrize("config", [{"use_draft_model": True}, {"ngram_match_min": 2}])
def test_tabbyapis_own_drafting_is_refused_before_weights_load(checkout, monkeypatch, config):
    monkeypatch.setenv("CONFIG", json.dumps(config))
    result = launch(checkout)
    assert (result.returncode, result.stdout) == (1, "")
    assert "set draft_mode to disabled" in result.stderr


def test_a_tabbyapi_with_another_backend_is_refused_by_what_it_lacks(checkout):
    (checkout / "backends/exllamav3/model.py").write_text("Cache = None")
    result = launch(checkout)
    assert result.returncode == 1
    assert "backends.exllamav3.model lacks AsyncGenerator" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backends"], "is not a TabbyAPI checkout"),
        ([".", "--sidecar-options", "lookup"], "--sidecar-options is not JSON"),
        ([".", "--sidecar-options", "[]"], "must be a JSON object"),
        ([".", "--sidecar-options", '{"timeout": 0}'], "timeout in sidecar must be a positive"),
        ([".", "--sidecar", "http://127.0.0.1:5599"], "endpoint"),
    ],
)
def test_the_launcher_names_a_mistake_before_tabbyapi_starts(
    checkout, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(checkout)
    monkeypatch.setattr(sys, "argv", ["tabby", *arguments])
    with pytest.raises(SystemExit, match="2"):
        tabby.main()
    assert message in capsys.readouterr().err.splitlines()[-1]

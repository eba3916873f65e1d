import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from dspark.drafter import SelfCheckError
from dspark.drafter.model.parts import LoadedParts
from dspark.exl3.backends.reference import ReferenceBackend
from dspark.tools.bench.card import products, results
from dspark.tools.bench.card import run as runner
from dspark.tools.bench.card.checks import real_text
from dspark.tools.bench.card.page import render_page
from dspark.tools.bench.card.plan import MACHINE, PARTS, SHORT, Part
from dspark.tools.bench.card.supervisor import run_part
from dspark.tools.commands.bench import card
from support.commands import run

CHECKOUT = Path(__file__).parents[3]


def stand_in(function, *arguments, name=None):
    return Part(name or function, 1, f"support.card_parts:{function}", arguments)


@pytest.fixture
def use_parts(monkeypatch, tmp_path):
    def use(*parts):
        monkeypatch.setattr(card, "PARTS", parts)
        monkeypatch.setattr(card, "_NAMES", [part.name for part in parts])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "MACHINE", stand_in("machine"))
    use(stand_in("succeeds"))
    return use


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def have_ended(processes):
    def has_ended(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    return all(map(has_ended, processes))


def assert_anonymous(text):
    for name in (getpass.getuser(), socket.gethostname()):
        assert not re.search(rf"\b{re.escape(name)}\b", text)
    assert not any(folder in text for folder in (f"{Path.home()}/", str(CHECKOUT), sys.prefix))


def test_a_part_that_fails_keeps_its_rows_and_stops_no_other(use_parts):
    watcher = stand_in("waits_to_be_saved", "dspark-card.json", name="watcher")
    use_parts(*map(stand_in, ("raises", "is_killed", "is_skipped", "succeeds")), watcher)
    outcome = run("bench", "card", "--json")
    saved, page = (Path(f"dspark-card.{suffix}").read_text() for suffix in ("json", "md"))
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout) == json.loads(saved)
    parts = json.loads(saved)["parts"]
    assert [part["status"] for part in parts.values()] == ["failed", "failed", "skipped", "ok", "ok"]
    assert parts["raises"]["rows"] == parts["is_killed"]["rows"] == [{"step": 1}]
    assert parts["raises"]["error"] == "MemoryError: <user>@<host> can't fill kernel.cubin | twice"
    assert 'File "card_parts.py"' in parts["raises"]["log"]
    assert "runs out of memory" in parts["is_killed"]["error"]
    assert parts["succeeds"]["rows"] == [{"batches": [1, 2, 4, 8, 16, 32], "figure": None}]
    assert parts["watcher"]["rows"][1] == {"saved": {"status": "running", "rows": [{"step": 1}]}}
    assert all(text in page for text in ("# dspark on A card", "Driver: 580.1", r"kernel.cubin \| twice"))
    assert_anonymous(saved + page)
    assert sorted(os.listdir()) == ["dspark-card.json", "dspark-card.md"]


def test_a_part_that_hangs_is_ended_with_what_it_started(monkeypatch):
    seen, clock = [], time.monotonic
    # The time limit passes once the part has reported.
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 100 * any(each["rows"] for each in seen))
    run_part(stand_in("hangs"), "cpu", "short", 50, seen.append)
    assert seen[-1]["status"] == "timed out"
    wait_for(partial(have_ended, seen[-1]["rows"][0]["processes"]))


def test_a_part_that_overruns_leaves_the_later_ones_their_shares(use_parts, monkeypatch):
    now, allowed = [0.0], []

    def pretend(part, device, form, seconds, on_progress):
        allowed.append(seconds)
        now[0] += {"slow": seconds, "quick": 8}.get(part.name, 20.4)
        rows = [{"device": "cpu", "hardware": "", "host_processor": "", "versions": {}}]
        on_progress({"status": "ok", "rows": rows, "seconds": 0})

    monkeypatch.setattr(runner, "run_part", pretend)
    monkeypatch.setattr(runner.time, "monotonic", lambda: now[0])
    use_parts(*(stand_in(name) for name in ("slow", "quick", "last")))
    run("bench", "card")
    assert allowed[1:] == pytest.approx([150, 150, 292])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_part_ends_with_the_command_and_the_results_so_far_stay(tmp_path, number):
    script = (
        "import pathlib, signal; from dspark.tools.bench.card import run, plan;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "run.MACHINE, hangs = (plan.Part(n, 1, f'support.card_parts:{n}') for n in ('machine', 'hangs'));"
        "run.run([hangs], None, True, 200, pathlib.Path('out.json'))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}

    def part():
        path = tmp_path / "out.json"
        return json.loads(path.read_text())["parts"]["hangs"] if path.exists() else {"rows": []}

    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as command:
        try:
            [row] = wait_for(lambda: part()["rows"])
        finally:
            command.send_signal(number)
    wait_for(partial(have_ended, row["processes"]))
    assert part()["status"] == ("interrupted" if number == signal.SIGINT else "running")


def test_only_earlier_results_are_ever_replaced_and_only_by_name(use_parts):
    Path("dspark-card.md").write_text("my notes")
    Path("notes.json").write_text('{"kind": "mine"}')
    Path("folder.json").mkdir()
    for name in ("dspark-card.json", "notes.json", "folder.json"):
        with pytest.raises((ValueError, OSError), match=r"nothing is overwritten|it is a folder"):
            run("bench", "card", "--output", name)
    assert run("bench", "card").exit_code == 0
    assert results.choose_path(None) == Path("dspark-card-3.json")
    assert results.choose_path(Path("dspark-card-2.json")) == Path("dspark-card-2.json")
    assert Path("dspark-card.md").read_text() == "my notes"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "card.md"], "must end in .json"),
        (["--output", "nowhere/card.json"], "no folder nowhere"),
        (["--parts", "succeeds,typo"], "not 'typo'"),
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--device", "cuda:9"], "^there is no cuda:9"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(use_parts, options, message):
    with pytest.raises(ValueError, match=message):
        run("bench", "card", *options)
    assert not os.listdir()


def test_the_short_form_measures_on_a_cpu():
    def rows(part):
        return list(resolve_name(part.function)("cpu", SHORT, *part.arguments))

    parts = {part.name: rows(part) for part in PARTS if part.name in ("text", "v41", "dense", "cublas")}
    assert [(row["passed"], row["rounds"]) for row in parts["text"]] == [(True, 1)] * 3
    for name in ("v41", "dense"):
        timed = [row for row in parts[name] if "replay_ms" in row]
        assert [(row["batch"], row["sampled"]) for row in timed] == [(1, 0), (1, 1), (2, 0), (2, 1)]
        assert all(row["samples"] >= 3 and row["eager_ms"]["p50"] > 0 for row in timed)
    measured = {(row["product"], row["copies"]) for row in parts["cublas"] if row["rival_us"] > 0}
    assert {("head", 1), ("ffn.experts", 2), ("attn.wo_a", 2), ("mlp.down_proj", 2)} < measured

    machine = next(resolve_name(MACHINE.function)("cpu", SHORT))
    parts = {name: {"status": "ok", "rows": each} for name, each in parts.items()}
    page = render_page({"form": "short", "date": "", "machine": machine, "parts": parts})
    assert all(text in page for text in ("| 2, sampled |", "| ffn.experts |", f"torch {version('torch')}"))


def test_another_back_end_is_timed_only_on_the_products_that_exllamav3_takes():
    rival = partial(products.on_backend, ReferenceBackend("cpu", torch.float32))
    rows = list(products.compare(torch.device("cpu"), SHORT, "a rival 1.0", rival))
    assert {row["format"][:4] for row in rows} == {"EXL3"}
    assert {row["product"] for row in rows} & {"ffn.experts", "main_proj", "fc"} == {"ffn.experts"}


def test_a_wrong_kernel_fails_the_real_text(monkeypatch):
    sound = LoadedParts.grouped_linear

    def spoiled(self, name, groups):
        product = sound(self, name, groups)
        return (lambda x: product(x).flip(1)) if self.ops.name != "reference" else product

    monkeypatch.setattr(LoadedParts, "grouped_linear", spoiled)
    with pytest.raises(SelfCheckError, match="beyond near ties"):
        list(real_text("cpu", SHORT))


def run_command(folder, *options, **variables):
    command = [sys.executable, "-m", "dspark.tools", "bench", "card", "--short", "--minutes", "20", *options]
    ended = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    saved = (folder / "dspark-card.json").read_text()
    assert ended.returncode == 0, ended.stderr + saved
    assert_anonymous(saved + (folder / "dspark-card.md").read_text())
    return json.loads(saved)["parts"]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_whole_command(tmp_path, device):
    parts = run_command(tmp_path, "--device", device, HF_HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    skipped = {name for name, part in parts.items() if not part["rows"]} - {"exllamav3"}
    assert skipped == ({"compile", "v41-tuned", "dense-tuned"} if device == "cpu" else set())
    for row in parts["server"]["rows"]:
        assert row["round_trip_ms"]["p50"] > row["drafter_ms"]["p50"] > 0


@pytest.mark.slow
def test_a_checkout_that_was_never_built_runs_without_the_servers_packages(tmp_path):
    pytest.importorskip("triton")
    for folder in CHECKOUT.glob("*/py.typed"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(folder.parent, tmp_path / "dspark" / folder.parent.name, ignore=ignored)
    blocked = ["zmq", "msgspec", "msgpack", "prometheus_client"]
    blocked += ["transformers", "matplotlib", "huggingface_hub"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")

    parts = run_command(tmp_path, "--device", "cpu", PYTHONPATH=str(tmp_path))
    assert {name for name, part in parts.items() if part["rows"]} == {"text", "cublas", *SHORT.drafters}
    assert parts["text"]["rows"][0]["backend"] == "reference"
    assert "pip install pyzmq" in parts["server"]["error"]

    # What only a card would import, and the launches that it would compile.
    script = (
        "import dspark.exl3.backends.exllamav3; from dspark.tools import compile;"
        "from dspark.tools.bench.card import checks, plan;"
        "print(len(compile.distinct_launches(checks.later_launches(plan.FULL))))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)) > 40

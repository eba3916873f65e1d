"""`vllm serve` on SmolLM2, over HTTP, with the plugin from its wheel and `dspark serve demo`.

vLLM is slow to start, so one server plays all the scenes and the tests read what happened.
"""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from dspark.client import Client
from dspark.drafter import Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.engines.trace.reader import TraceReader
from dspark.engines.transformers import Engine
from dspark.tools.generation import summarise
from dspark.tools.inspection import describe
from support.commands import run_json
from support.logs import columns, read_log
from support.sidecar import PATIENCE, ProcessSidecar, ThreadSidecar, ipc_endpoint, wait_until
from support.targets import SMOLLM
from support.vllm_server import VllmServer, scrape, total

CHAT = "/v1/chat/completions"
PRIMES = "Write a Python function that tells whether a number is prime, and then explain how it works."
ECHO = "Repeat this sentence exactly: The quick brown fox jumps over the lazy dog."


def user(text):
    return {"role": "user", "content": text}


class Show:
    """Keeps each request's prompt and tokens, and how each scene moved the plugin's metrics."""

    def __init__(self, server):
        self.server, self.answers, self.scenes = server, {}, {}
        self.metrics = server.metrics()

    def ask(self, name, *messages, tokens=12, **options):
        reply = self.server.post(CHAT, **self._body(name, messages, tokens), **options)
        [choice] = reply["choices"]
        self.answers[name] = reply["prompt_token_ids"], choice["token_ids"]
        return choice["message"]["content"]

    def stream(self, name, *messages, tokens=12):
        for chunk in self.server.stream(CHAT, **self._body(name, messages, tokens)):
            _, so_far = self.answers.setdefault(name, (chunk.get("prompt_token_ids"), []))
            so_far += chunk["choices"][0].get("token_ids") or ()
            yield len(so_far)

    def end_scene(self, name):
        before, self.metrics = self.metrics, self.server.metrics()
        self.scenes[name] = {key: value - before.get(key, 0) for key, value in self.metrics.items()}

    def statuses(self, scene):
        return {key[1] for key, count in self.scenes[scene].items() if key[0] == "rounds_total" and count}

    def wait_for_drafts(self):
        """The client looks for a sidecar only while vLLM steps."""
        before = self.server.metrics()["rounds_total", "ok"]
        probe = {"prompt": "Hello", "max_tokens": 2}
        wait_until(
            lambda: (
                self.server.post("/v1/completions", **probe)
                and self.server.metrics()["rounds_total", "ok"] > before
            )
        )

    @staticmethod
    def _body(name, messages, tokens):
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"request_id": name, "messages": messages, "max_tokens": tokens, **greedy}


def upgraded_copy(folder):
    """The demo drafter with slightly other weights."""
    shutil.copytree(files("dspark.drafter") / "bundled", folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    tensors["mtp.0.attn_norm.weight"] *= 1.01
    save_file(tensors, folder / "model.safetensors", metadata)
    return folder


def play(show, endpoint, upgrade):
    show.ask("alone", user(ECHO))
    show.end_scene("no sidecar")
    with ProcessSidecar("demo", endpoint=endpoint) as sidecar:
        show.wait_for_drafts()
        show.end_scene("arrival")
        answer = show.ask("cold", user(PRIMES), cache_salt="a")
        show.end_scene("cold")
        show.ask("hit", user(PRIMES), cache_salt="a")
        show.end_scene("hit")
        show.ask(
            "turn", user(PRIMES), {"role": "assistant", "content": answer}, user("Go on."), cache_salt="a"
        )
        show.end_scene("second turn")
        show.ask("echo", user(ECHO), cache_salt="b")
        show.end_scene("echo")
        with ThreadPoolExecutor() as pool:
            streamed = pool.submit(list, show.stream("water", user("Why does water boil on a mountain?")))
            show.ask("sum", user("What is 17 plus 25? Show the steps."))
            assert len(streamed.result()) > 2
        show.end_scene("concurrent")
        for count in show.stream("killed", user("List the planets of the solar system."), tokens=20):
            if count > 1 and sidecar.process.poll() is None:
                sidecar.kill()
        show.end_scene("outage")
        show.breaker_in_outage = total(show.metrics, "breaker_open")
    with ProcessSidecar(upgrade, endpoint=endpoint):
        show.wait_for_drafts()
        show.end_scene("return")
        show.ask("upgraded", user("Write a short letter that thanks a neighbour."))
        show.end_scene("upgraded")


def logged_rounds(log):
    return sum(
        int(count)
        for line in re.findall(r"sidecar rounds: ([^;]*)", log)
        for count in re.findall(r"\d+", line)
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    described = describe(
        Checkpoint("demo", headers_only=True), 1, None, "float32"
    )  # as `dspark inspect` does
    (folder / "drafter.json").write_text(json.dumps(described))
    options = {"drafter": str(folder / "drafter.json"), "metrics": 0, "lookup": True, "timeout": 5}
    options |= {"log": str(folder / "log.jsonl"), "log_token_ids": True, "record": str(folder / "trace")}
    with ipc_endpoint() as endpoint:
        config = {"method": "dspark_sidecar", "speculator_options": {"endpoint": endpoint, **options}}
        with VllmServer(
            SMOLLM, max_model_len=256, max_num_seqs=4, async_scheduling=True, speculative_config=config
        ) as server:
            server.wait_ready()
            play(show := Show(server), endpoint, upgraded_copy(folder / "upgrade"))
            wait_until(
                lambda: logged_rounds(server.log()) == total(server.metrics(), "rounds_total"), pause=0.5
            )
            ours, theirs = server.metrics(), scrape(server.url)
            server.process.terminate()
            server.process.wait(PATIENCE)
            return SimpleNamespace(
                show=show, ours=ours, theirs=theirs, log=server.log(), path=folder / "log.jsonl"
            )


def logged(run, kind, name):
    return [line for line in read_log(run.path, kind) if line["request"].startswith(f"chatcmpl-{name}")]


def test_the_wheel_is_small_and_pure_and_changes_no_package(installation):
    assert installation.wheel.name.endswith("-py3-none-any.whl")
    assert installation.wheel.stat().st_size < 500_000
    assert installation.before.items() <= installation.after.items()
    assert installation.after.keys() - installation.before.keys() - {"msgpack"} == {"dspark-plugin"}


def test_greedy_text_equals_plain_decoding_in_every_scene(run):
    """One pass over a whole text shows each position's best token."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    for name, (prompt, tokens) in run.show.answers.items():
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert len(tokens) >= 12
        assert tokens == logits.argmax(-1).tolist(), name


def test_vllm_starts_without_the_sidecar_and_drafts_once_it_is_up(run):
    assert "Starting without it, with the layers [2, 14, 23, 29]" in run.log
    assert run.show.statuses("no sidecar") == {"unavailable"}
    assert run.show.statuses("cold") == {"ok"}
    assert run.show.scenes["cold"]["accepted_drafts_total", "0", "drafter"] > 0


def test_lookup_copies_from_the_text_while_there_is_no_sidecar(run):
    rounds = logged(run, "round", "alone")
    assert sum(line.get("lookup_accepted", 0) for line in rounds) >= 5
    assert run.show.scenes["no sidecar"]["accepted_drafts_total", "0", "lookup"] > 0


def test_after_a_prefix_hit_the_drafts_are_those_of_the_uncached_prompt(run):
    """Its salt kept the first request from any hit."""
    cold, hit = (
        columns(logged(run, "round", name), "position", "status", "drafts") for name in ("cold", "hit")
    )
    assert hit == cold
    restored = {name: total(scene, "restored_rows_total") for name, scene in run.show.scenes.items()}
    assert restored["cold"] == 0 < restored["hit"] <= restored["second turn"]
    assert run.show.statuses("hit") == run.show.statuses("second turn") == {"ok"}


def test_concurrent_requests_share_calls(run):
    scene = run.show.scenes["concurrent"]
    assert total(scene, "rounds_total") > total(scene, "wait_seconds_count")


def test_a_killed_sidecar_is_an_outage_and_its_upgrade_drafts(run):
    assert run.show.statuses("outage") >= {"ok", "unavailable"}
    assert (run.show.breaker_in_outage, total(run.ours, "breaker_open")) == (1, 0)
    assert re.search("using another drafter.*identity.*sidecar outage over", run.log, re.DOTALL)
    assert run.show.statuses("upgraded") == {"ok"}
    assert run.show.scenes["upgraded"]["accepted_drafts_total", "0", "drafter"] > 0


def test_our_acceptance_is_vllms_without_the_padding(run):
    assert (
        0
        < total(run.ours, "verified_drafts_total")
        < total(run.theirs, "vllm:spec_decode_num_draft_tokens_total")
    )
    # vLLM leaves out the pass that it runs past a request's end, under async scheduling.
    theirs = total(run.theirs, "vllm:spec_decode_num_accepted_tokens_total")
    assert (
        0 < theirs <= total(run.ours, "accepted_drafts_total") <= theirs + 5 * len(read_log(run.path, "end"))
    )


def test_the_log_is_whole_after_sigterm(run):
    for name, (prompt, tokens) in run.show.answers.items():
        assert [token for line in logged(run, "round", name) for token in line["tokens"]] == tokens[1:]
        ends = columns(logged(run, "end", name), "position", "reason")
        assert ends == [(len(prompt) + len(tokens) - 1, "length")]


def test_the_trace_has_the_texts_and_the_rows_of_prefix_hits(run):
    with TraceReader(path := run.path.with_name("trace")) as trace:
        starts = {tuple(text.tokens.tolist()): text.start for text in trace.texts()}
    for name in ("hit", "turn", "water", "sum", "killed", "upgraded"):
        prompt, tokens = run.show.answers[name]
        assert tuple(prompt + tokens) in starts
        assert name not in ("hit", "turn") or starts[tuple(prompt + tokens)] == 0
    assert run_json("replay", path, "--drafter", "demo")["accepted_length"] > 1.3


def test_accepted_length_with_lookup_is_within_5_percent_of_our_engines(run):
    names = "cold", "turn", "water", "sum", "echo"
    with ThreadSidecar(Drafter.load("demo")) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        engine = Engine.load(SMOLLM, client=client, lookup=True)
        ours = engine.generate([run.show.answers[name][0] for name in names], max_new_tokens=12, stop_ids=())
    theirs = [line for name in names for line in logged(run, "round", name)]
    held = sum(line["lookup_accepted" if line["verified"] == "lookup" else "accepted"] for line in theirs)
    length, expected = 1 + held / len(theirs), summarise(ours)["accepted_length"]
    print(f"accepted length with lookup: {length:.3f} in vLLM, {expected:.3f} in our engine")
    assert {line["verified"] for line in theirs} == {"drafter", "lookup"}
    assert length == pytest.approx(expected, rel=0.05)

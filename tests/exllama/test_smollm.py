"""SmolLM2 in exllamav3's generator, drafted for by `dspark serve demo`.

The scenes are played once, and the tests read what happened. On a card every module is exllamav3's own.
"""

import itertools
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from dspark.client import Client
from dspark.engines.exllamav3 import with_sidecar
from dspark.engines.transformers import Engine
from dspark.engines.transformers.text import encode_prompt
from support.exllamav3_jobs import ON_CPU, Run, load
from support.logs import read_log
from support.sidecar import PATIENCE, ProcessSidecar, ipc_endpoint, wait_until
from support.targets import SMOLLM

pytestmark = [] if ON_CPU else [pytest.mark.gpu]

NEW_TOKENS = 32
TIE = 0.0 if ON_CPU else 0.1  # float16 logits depend on a pass's width, so closer ones may swap
STORY = " ".join(f"On day {day} the ship sailed {day * 7} miles east." for day in range(1, 19))
PROMPTS = {
    "primes": "Write a Python function that tells whether a number is prime, and then explain how it works.",
    "water": "Why does water boil sooner on a mountain?",
    "letter": "Write a short letter that thanks a neighbour for watering the plants.",
    "sum": "What is 17 plus 25? Show the steps.",
    "long": f"{STORY} Describe the voyage.",
    "cancelled": "Describe how a bicycle's gears work.",
    "outage": "List the planets of the solar system in order.",
}
BATCH = ("primes", "water", "letter", "sum")
AGAIN = {"hit": "long", "moved": "long", "beside": "water"}


@pytest.fixture(scope="module")
def target():
    if not ON_CPU:
        pytest.importorskip("marisa_trie", reason="needs exllamav3 with its dependencies")
    return load(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]), tokens=3072)


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    found = {name: encode_prompt(tokenizer, text) for name, text in PROMPTS.items()}
    return found | {name: found[first] for name, first in AGAIN.items()}


@pytest.fixture(scope="module")
def sidecar():
    with ipc_endpoint() as endpoint, ProcessSidecar("demo", endpoint=endpoint) as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def plain(target, prompts):
    from exllamav3 import Generator

    with Run(Generator(**vars(target))) as run:
        for name in PROMPTS:
            run.add(name, prompts[name], NEW_TOKENS, return_logits=True)
        return run.finish()


@pytest.fixture(scope="module")
def our_engine(prompts, sidecar):
    with Client(sidecar.endpoint, PATIENCE) as client:
        engine = Engine.load(SMOLLM, device="cpu", client=client)
        found = engine.generate([prompts[name] for name in BATCH], max_new_tokens=NEW_TOKENS, stop_ids=())
        return dict(zip(BATCH, found, strict=True))


@pytest.fixture(scope="module")
def played(target, prompts, sidecar, plain, tmp_path_factory):
    from exllamav3 import Generator

    log = tmp_path_factory.mktemp("log") / "log.jsonl"
    options = {"endpoint": sidecar.endpoint, "timeout": 5.0, "log": str(log), "log_token_ids": True}
    generator = with_sidecar(
        Generator, **vars(target), sidecar=options, max_chunk_size=256, record_draft_stats=True
    )
    with Run(generator) as run:

        def add(*names):
            for name in names:
                run.add(name, prompts[name], NEW_TOKENS)
            return run

        add(*BATCH).finish()
        add("long").finish()
        add("hit").finish()
        add("cancelled", "beside").until("cancelled", 6)
        generator.cancel(run.jobs["cancelled"])
        moved_pages = run.defragment()
        add("moved").finish()
        add("outage").until("outage", 3)
        sidecar.kill()
        for _ in range(4):
            run.step()
        sidecar.start()
        wait_until(lambda: run.step() or run.ends.get("outage"), pause=0.1)  # probes are up to 0.4 s apart
    lines = {name: [] for name in run.jobs}
    names = {str(job.serial_number): name for name, job in run.jobs.items()}
    for line in read_log(log):
        if "request" in line:
            lines[names[line["request"]]].append(line)
    rounds, ends = (
        {name: each[:-1] for name, each in lines.items()},
        {name: each[-1] for name, each in lines.items()},
    )
    return SimpleNamespace(run=run, rounds=rounds, ends=ends, moved_pages=moved_pages)


def drafts_of(rounds):
    return [(line["position"], line["status"], line["drafts"]) for line in rounds]


def assert_same_text(found, plain, name):
    expected, margins = plain.tokens[name][: len(found)], plain.margins[name]
    differences = [at for at, pair in enumerate(zip(found, expected, strict=True)) if pair[0] != pair[1]]
    assert not differences or margins[differences[0]] < TIE


@pytest.mark.parametrize("name", [*PROMPTS, *AGAIN])
def test_tokens_equal_plain_decoding(played, plain, name):
    found = played.run.tokens[name]
    assert 6 <= len(found) < NEW_TOKENS if name == "cancelled" else len(found) == NEW_TOKENS
    assert_same_text(found, plain, AGAIN.get(name, name))
    assert sum(line["accepted"] for line in played.rounds[name]) > 0


def test_plain_decoding_is_that_of_transformers(plain, our_engine):
    for name, completion in our_engine.items():
        assert_same_text(completion.token_ids, plain, name)


def test_accepted_length_is_within_5_percent_of_the_transformers_engines(played, our_engine):
    rounds = [line for name in BATCH for line in played.rounds[name]]
    assert {line["status"] for line in rounds} == {"ok"}
    assert max(line.get("batch", 1) for line in rounds) == len(BATCH)
    found = 1 + sum(line["accepted"] for line in rounds) / len(rounds)
    theirs = our_engine.values()
    expected = 1 + sum(each.accepted for each in theirs) / sum(each.rounds for each in theirs)
    print(
        f"accepted length {found:.3f} over {len(rounds)} rounds; the transformers engine's is {expected:.3f}"
    )
    assert expected > 1.5
    assert found == pytest.approx(expected, rel=0.05)


def test_a_chunked_prompt_drafts_from_a_whole_window(played):
    assert played.run.chunks["long"] > 1
    assert {line["status"] for line in played.rounds["long"]} == {"ok"}


@pytest.mark.parametrize("name", ["hit", "moved"])
def test_a_prefix_hit_drafts_as_the_first_time_did_before_and_after_defragmentation(played, prompts, name):
    assert played.moved_pages > 2
    assert played.run.ends[name]["cached_tokens"] == len(prompts[name]) - 1
    assert {line["status"] for line in played.rounds[name]} == {"ok"}
    if ON_CPU:
        assert drafts_of(played.rounds[name]) == drafts_of(played.rounds["long"])


def test_each_job_ends_in_the_log_with_its_reason(played):
    reasons = {name: line["reason"] for name, line in played.ends.items()}
    assert reasons == dict.fromkeys(reasons, "length") | {"cancelled": "aborted"}


def test_an_outage_gives_plain_steps_and_then_drafts_resume(played):
    rounds = played.rounds["outage"]
    drafted = [key for key, _ in itertools.groupby(bool(line["drafts"]) for line in rounds)]
    assert drafted == [True, False, True]
    # exllamav3's own count of the rows that it verified, which would include padding.
    verified = sum(stats[1] for stats in played.run.jobs["outage"].draft_stats)
    assert len(played.run.jobs["outage"].draft_stats) == sum(line["offered"] > 0 for line in rounds)
    assert 0 <= verified - sum(line["offered"] for line in rounds) < 5  # the last block may outrun the text

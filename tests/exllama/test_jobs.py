"""Every path of a job through the real generator, with a tiny Llama and a drafter that checks its windows."""

import asyncio
import gc
import logging
import re
import urllib.request
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exllamav3 import AsyncGenerator, AsyncJob, ComboSampler, Generator, MMEmbedding
from exllamav3.generator.sampler import ArgmaxSampler, custom
from exllamav3.modules.gated_delta_net import GDNState
from tokenizers import Tokenizer, decoders, models

from dspark.client.stats import fetch_stats
from dspark.engines.exllamav3 import interface, stand_ins, tabby, with_sidecar
from dspark.engines.exllamav3.requests import Request
from dspark.engines.trace.reader import TraceReader
from dspark.protocol.endpoints import parse_endpoint
from support.exllamav3_jobs import Run, load
from support.fake_drafter import BLOCK, FakeDrafter, Output
from support.logs import columns, read_log
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint, wait_until
from support.targets import tiny_target

VOCAB, HIDDEN, LAYERS, WINDOW = 128, 32, 4, 16
TAPS = (3, 1, 4)  # out of order, and with the last layer's output
RIGHT = 2
REFERENCE = tiny_target(vocab_size=VOCAB, num_hidden_layers=LAYERS)
REFERENCE.config.tie_last_hidden_states = False  # so that the last state precedes the final norm


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


class CheckedDrafter(FakeDrafter):
    """Its first two drafts are right, if its window holds transformers' states of one of `texts()`."""

    def __init__(self, **info):
        sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "target_layers": LAYERS, "tap_layers": TAPS}
        super().__init__(**{"window": WINDOW, "keepable": 1024} | sizes | info)
        self.texts, self.wrong_windows, self.confidences = list, [], [0.9] * BLOCK

    def draft(self, slots, anchors, last_positions, *_):
        ids = np.array(list(map(self._drafts, slots, anchors, last_positions)))
        return Output(ids, np.tile(self.confidences, (len(ids), 1)), np.ones(ids.shape))

    def _drafts(self, slot, anchor, last):
        rows = {at: row for at, row in self._windows[slot].rows.items() if at <= last}
        for text in (text[: last + 2] for text in self.texts() if text[last + 1 : last + 2] == [anchor]):
            output = REFERENCE(torch.tensor([text]), output_hidden_states=True)
            taps = torch.cat([output.hidden_states[layer][0] for layer in TAPS], 1).numpy()
            if last in rows and np.allclose(list(rows.values()), taps[list(rows)], rtol=2e-3, atol=2e-2):
                ids = [int(output.logits[0, -1].argmax())]
                for _ in range(RIGHT):
                    output = REFERENCE(torch.tensor([text + ids]))
                    ids.append(int(output.logits[0, -1].argmax()))
                return ids[:RIGHT] + [(ids[RIGHT] + 1) % VOCAB] * (BLOCK - RIGHT)
        self.wrong_windows.append(last)
        return [0] * BLOCK


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    REFERENCE.save_pretrained(folder)
    letters = Tokenizer(models.BPE({chr(code): code for code in range(VOCAB)}, []))  # no token is held back
    letters.decoder = decoders.Fuse()
    letters.save(str(folder / "tokenizer.json"))
    return load(folder, tokens=2048)


@pytest.fixture
def sidecar():
    with ipc_endpoint() as endpoint, ThreadSidecar(CheckedDrafter(), endpoint) as sidecar:
        yield sidecar
    assert sidecar.drafter.wrong_windows == []


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def drafted(target, sidecar):
    @contextmanager
    def start(options=(), **settings):
        options = {"endpoint": sidecar.endpoint, "timeout": PATIENCE} | dict(options)
        with Run(with_sidecar(Generator, **vars(target), sidecar=options, **settings)) as run:
            if "shadow" not in options:
                sidecar.drafter.texts = lambda: [
                    job.sequences[0].sequence_ids.torch()[0].tolist() for job in run.generator.active_jobs
                ]
            yield run

    return start


@pytest.fixture
def plain(target):
    def answer(tokens, count, **settings):
        with Run(Generator(**vars(target))) as run:
            return run.add("plain", tokens, count, **settings).finish().tokens["plain"]

    return answer


def open_requests(sidecar):
    return fetch_stats(parse_endpoint(sidecar.endpoint), None, PATIENCE)["stats"]["slots_used"]


def widths(job):
    return [stats[1] for stats in job.draft_stats]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_batch_with_chunked_prompts_gets_the_right_windows(drafted, plain, sidecar, log, prefix_cache):
    prompts = {"short": prompt(20, 1), "long": prompt(520, 2), "one token": [7], "a page": prompt(257, 3)}
    expected = {name: plain(tokens, 13) for name, tokens in prompts.items()}
    with drafted({"prefix_cache": prefix_cache, "log": str(log)}, max_chunk_size=256) as run:
        for name, tokens in prompts.items():
            run.add(name, tokens, 13)
        assert run.finish().tokens == expected
        assert run.chunks["long"] == 3
        assert run.totals.rounds == {"ok": 4 * 4}
        wait_until(lambda: open_requests(sidecar) == 0)
    assert prefix_cache or sidecar.drafter.rows_inserted <= 4 * (WINDOW + 13)
    for serial, tokens in enumerate(prompts.values()):
        lines = [line for line in read_log(log, "round") if line["request"] == str(serial)]
        rounds = [(len(tokens) + 3 * index, BLOCK, RIGHT) for index in range(4)]
        assert columns(lines, "position", "offered", "accepted") == rounds


def test_prompts_find_their_jobs_when_the_pass_swaps_its_tables_for_copies(drafted, target, monkeypatch):
    """Tensor parallelism does that."""
    prefill = target.model.prefill

    def in_parallel(input_ids, params):
        params.update({key: params[key].clone() for key in ("block_table", "cache_seqlens")})
        prefill(input_ids, params)

    monkeypatch.setattr(target.model, "prefill", in_parallel)
    with drafted() as run:
        for seed in range(3):
            run.add(seed, prompt(256) + prompt(9, seed), 4)
        assert run.finish().totals.rounds == {"ok": 3}


def test_a_blocks_scalar_is_part_of_its_tap(drafted, target, monkeypatch):
    """Gemma 4's blocks have one."""
    for index, scalar in enumerate((0.5, 1.5, 0.25, 0.7)):
        layer = REFERENCE.model.layers[index]
        monkeypatch.setattr(target.model.modules[1 + index], "layer_scalar_f", scalar)
        monkeypatch.setattr(layer, "forward", lambda *a, f=layer.forward, s=scalar, **k: f(*a, **k) * s)
    with drafted() as run:
        assert run.add("job", prompt(20), 7).finish().jobs["job"].accepted_draft_tokens == 2 * RIGHT


def test_a_requeued_job_keeps_its_window_and_its_name(drafted, plain, log):
    expected = plain(prompt(245), 30)
    with drafted({"log": str(log), "prefix_cache": False}) as run:
        assert run.add("job", prompt(245), 30, max_rq_tokens=4).finish().tokens["job"] == expected
        assert run.jobs["job"].is_requeued
        assert set(run.totals.rounds) == {"ok"}
    assert columns(read_log(log, "end"), "request", "position", "reason") == [("0", 274, "length")]


def test_a_second_turn_drafts_from_cached_rows_of_the_first_answer(drafted):
    with drafted() as run:
        history = prompt(40) + run.add("first", prompt(40), 13).finish().tokens["first"]
        run.add("second", [*history, 5], 7).finish()
        assert run.ends["second"]["cached_tokens"] >= len(history) - 1
        assert set(run.totals.rounds) == {"ok"}


def test_without_the_prefix_cache_a_hit_is_partial(drafted):
    with drafted({"prefix_cache": False}) as run:
        run.add("first", prompt(40), 4).finish().add("second", prompt(40), 4).finish()
        assert run.totals.rounds == {"ok": 1, "partial": 1}


def test_salts_images_and_other_weights_keep_rows_apart(target):
    def scope(folder="target", **settings):
        with Run(Generator(**vars(target))) as run:
            return (
                Request(run.add("job", [1, 2], 1, **settings).jobs["job"], folder, True).step(None, 0).scope
            )

    image = MMEmbedding(torch.zeros(1, HIDDEN), torch.tensor([[-1]]))
    assert scope() == scope()
    assert len({scope(), scope("other"), scope(cache_salt="a"), scope(embeddings=[image])}) == 4


@pytest.mark.parametrize("how", ["cancel", "clear_queue", "close"])
def test_a_job_that_is_dropped_frees_its_slot_at_once(drafted, sidecar, log, how):
    with drafted({"log": str(log)}) as run:
        run.add("job", prompt(20), 100).until("job", 5)
        assert open_requests(sidecar) == 1
        getattr(run.generator, how)(*[run.jobs["job"]] * (how == "cancel"))
        wait_until(lambda: open_requests(sidecar) == 0)
    assert columns(read_log(log, "end"), "reason") == [("aborted",)]


def test_a_stop_token_inside_a_block_ends_the_text_there(drafted, plain, log):
    answer = plain(prompt(20), 8)
    with drafted({"log": str(log)}) as run:
        assert run.add("job", prompt(20), 8, stop_conditions=[answer[4]]).finish().tokens["job"] == answer[:4]
    assert columns(read_log(log, "round"), "offered", "accepted") == [(BLOCK, RIGHT), (1, 1)]
    assert columns(read_log(log, "end"), "position", "reason") == [(24, "stop")]


@pytest.mark.parametrize("options", [{}, {"lookup": True}], ids=["alone", "lookup"])
def test_a_banned_string_rewinds_the_window(drafted, plain, sidecar, options):
    sidecar.restart(CheckedDrafter(window=128))  # a full one would be short of the rows that it had dropped
    free = plain(prompt(30), 40)
    banned = ["".join(map(chr, free[6:11]))]  # it spans passes
    expected = plain(prompt(30), 40, banned_strings=banned)
    assert expected != free
    with drafted(options) as run:
        assert run.add("job", prompt(30), 40, banned_strings=banned).finish().tokens["job"] == expected
        assert set(run.totals.rounds) == {"ok"}


def test_a_recurrent_targets_checkpoints_and_replays_keep_the_window_right(
    drafted, plain, sidecar, target, monkeypatch, log
):
    """The Llama is given exllamav3's state for linear attention, with no layers in it."""
    free = plain(prompt(251), 30)
    banned = ["".join(map(chr, free[12:17]))]
    expected = plain(prompt(251), 30, banned_strings=banned)
    monkeypatch.setitem(target.model.caps, "recurrent_states", True)
    monkeypatch.setattr(target.cache, "recurrent_state_cls", GDNState)
    monkeypatch.setattr(target.cache, "max_history", 3)
    sidecar.restart(CheckedDrafter(window=512))
    with drafted({"log": str(log)}) as run:
        run.add("job", prompt(251), 30, banned_strings=banned).add("mate", prompt(20, 1), 40).finish()
        assert run.tokens["job"] == expected != free
        assert run.chunks["job"] == 2  # the second replays from a checkpoint
        assert set(run.totals.rounds) == {"ok"}
    rounds = columns(
        [line for line in read_log(log, "round") if line["request"] == "0"], "position", "offered"
    )
    assert rounds[:3] == [(251, 3), (254, 1), (256, 3)]  # a checkpoint cuts the block at a page's end


def test_a_healed_token_and_a_seeded_sampler_give_the_text_of_plain_decoding(drafted, plain):
    class Drawn(ArgmaxSampler):
        def forward(self, logits, past_ids, seed, *rest, **keywords):
            noise = torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed))
            return super().forward(logits - (-noise.log()).log(), past_ids, seed, *rest, **keywords)

    settings = {"sampler": Drawn(), "seed": 3, "token_healing": True}
    expected = plain(prompt(20), 30, **settings)
    assert expected != plain(prompt(20), 30, token_healing=True)
    with drafted() as run:
        assert run.add("job", prompt(20), 30, **settings).finish().tokens["job"] == expected
        assert run.jobs["job"].accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("options", "settings", "width"),
    [({"threshold": 0}, {}, 5), ({}, {}, 4), ({"threshold": 0.6}, {}, 0), ({}, {"num_draft_tokens": 1}, 1)],
)
def test_confidences_set_the_verify_length(drafted, sidecar, options, settings, width):
    sidecar.drafter.confidences = [0.5] * BLOCK
    with drafted(options, record_draft_stats=True, **settings) as run:
        assert set(widths(run.add("job", prompt(20), 10).finish().jobs["job"])) == {width} - {0}
        assert set(run.totals.rounds) == {"ok"}


def test_rows_are_sent_while_the_row_limit_leaves_no_room_for_drafts(drafted, log):
    with drafted({"prefix_cache": False, "log": str(log)}, draft_max_rows=3) as run:
        run.add("brief", prompt(20, 1), 6).add("lasting", prompt(20, 2), 12).finish()
    lasting = [line["status"] for line in read_log(log, "round") if line["request"] == "1"]
    assert lasting == ["not_asked"] * 5 + ["ok"] * 2


def test_a_job_past_the_sidecars_length_goes_on_plainly_without_a_slot(drafted, plain, sidecar):
    sidecar.restart(CheckedDrafter(max_model_len=26))
    expected = plain(prompt(20), 14)
    with drafted() as run:
        run.add("job", prompt(20), 14).until("job", 10)
        wait_until(lambda: open_requests(sidecar) == 0)
        assert run.finish().tokens["job"] == expected
        assert run.totals.rounds == {"ok": 2, "out_of_range": 7}


def test_a_generator_starts_without_the_sidecar_and_drafts_once_it_is_up(
    drafted, plain, sidecar, monkeypatch
):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    expected = plain(prompt(20), 200)
    sidecar.stop()
    with drafted({"timeout": 0.5}, record_draft_stats=True) as run:
        run.add("job", prompt(20), 200).until("job", 4)
        assert run.totals.rounds == {"unavailable": 3}
        assert widths(run.jobs["job"]) == []
        sidecar.start()
        wait_until(lambda: run.step() or run.totals.rounds["ok"], pause=0.05)
        run.generator.cancel(run.jobs["job"])
        assert run.tokens["job"] == expected[: len(run.tokens["job"])]


def test_lookup_drafts_with_no_sidecar(drafted, plain, sidecar, monkeypatch):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    forced = torch.tensor([prompt(20)])  # the tiny target never repeats its prompt by itself
    sidecar.stop()
    with drafted({"lookup": True, "timeout": 0.01}) as run:
        run.add("job", prompt(20), 20).jobs["job"].constrain_output_now(forced)
        assert run.finish().tokens["job"] == prompt(20)
        assert run.jobs["job"].accepted_draft_tokens >= 12
        assert {source for source, _, _ in run.totals.blocks} == {"lookup"}


def test_an_error_in_the_adapter_costs_no_token(drafted, plain, monkeypatch, caplog):
    expected = plain(prompt(20), 20)
    with drafted() as run:
        run.add("job", prompt(20), 20).until("job", 4)
        for name in ("dspark.engines.connection.Connection.draft", f"{stand_ins.__name__}.join_taps"):
            with monkeypatch.context() as patch:
                patch.setattr(name, lambda *_, **__: 1 / 0)
                run.step()
        assert run.finish().tokens["job"] == expected
        assert run.totals.rounds["failed"] == 2
    assert "in the exllamav3 adapter: ZeroDivisionError" in caplog.text


def test_shadow_mode_verifies_nothing_and_scores_each_position(drafted, plain, sidecar, log):
    prompts = [prompt(300, 1), prompt(20, 2)]
    answers = [plain(tokens, 10) for tokens in prompts]
    sidecar.drafter.texts = lambda: [tokens + answer for tokens, answer in zip(prompts, answers, strict=True)]
    with drafted({"shadow": str(log)}, max_chunk_size=256, record_draft_stats=True) as run:
        run.add(0, prompts[0], 10).add(1, prompts[1], 10).finish()
        assert [run.tokens[0], run.tokens[1]] == answers
        assert widths(run.jobs[0]) == widths(run.jobs[1]) == []
    assert {(line["mode"], line["engine"]) for line in read_log(log, "run")} == {("shadow", "exllamav3")}
    lines = [line for line in read_log(log, "round") if line["request"] == "0"]
    assert columns(lines, "position", "status", "accepted") == [
        (position, "ok", min(RIGHT, 309 - position)) for position in range(300, 309)
    ]
    assert all("lookup_offered" in line for line in lines)
    assert sorted(columns(read_log(log, "end"), "position", "reason")) == [(29, "length"), (309, "length")]


@pytest.mark.parametrize("mode", ["log", "shadow"])
def test_a_trace_holds_whole_prompts_through_hits_and_rewinds(drafted, plain, sidecar, log, tmp_path, mode):
    free = plain(prompt(40), 20)
    banned = ["".join(map(chr, free[6:11]))]
    answers = [free, plain(prompt(40), 20, banned_strings=banned)]
    sidecar.drafter.texts = lambda: [prompt(40) + answer for answer in answers]
    with drafted({mode: str(log), "record": str(tmp_path / "trace"), "prefix_cache": False}) as run:
        run.add("first", prompt(40), 20).finish().add("hit", prompt(40), 20, banned_strings=banned).finish()
    with TraceReader(tmp_path / "trace") as trace:
        first, *_, last = texts = list(trace.texts())
        assert [first.tokens[40:].tolist(), last.tokens[40:].tolist()] == answers
        for text in texts:
            assert text.start == 0
            states = REFERENCE(
                torch.tensor([text.tokens[:-1].tolist()]), output_hidden_states=True
            ).hidden_states
            rows = trace.rows(text, 0, len(text.tokens) - 1, range(len(TAPS))).view(np.float16)
            assert np.allclose(rows, torch.cat([states[layer][0] for layer in TAPS], 1), rtol=2e-3, atol=2e-2)


def test_metrics_count_drafts_and_clamped_rows(drafted, sidecar, target, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "dspark.engines")
    with drafted({"metrics": 0}) as run:
        [url] = re.findall(r"http://\S+", caplog.text)
        run.add("job", prompt(20), 7).finish()
        page = urllib.request.urlopen(url).read().decode()
        assert 'dspark_engine_accepted_drafts_total{position="1",source="drafter"} 2.0' in page
        assert "dspark_engine_clamped_rows_total 0.0" in page

        embedding = target.model.modules[0]
        huge = embedding.stored.clone()
        huge[1, 3], huge[2, 4] = 2.8e5, -2.8e5
        monkeypatch.setattr(embedding, "stored", huge)
        run.add("huge", [9, 1, 9, 2, 1, 9], 1).finish()
        assert "dspark_engine_clamped_rows_total 3.0" in urllib.request.urlopen(url).read().decode()
    assert caplog.text.count("has clamped taps") == 1
    assert "3 rows clamped" in caplog.text


def test_the_launcher_lets_go_of_an_unloaded_models_generator(target, sidecar):
    backend = SimpleNamespace(Cache=None, AsyncGenerator=AsyncGenerator)
    tabby._join(backend, {"endpoint": sidecar.endpoint}, None)

    async def load_and_unload():
        made = backend.AsyncGenerator(**vars(target))
        await made.close()
        return weakref.ref(made.generator)

    generator = asyncio.run(load_and_unload())
    gc.collect()
    assert generator() is None


def test_the_asynchronous_generator_drafts_and_closes_the_log(target, plain, sidecar, log):
    expected = plain(prompt(20), 10)
    sidecar.drafter.texts = lambda: [prompt(20) + expected]

    async def serve():
        options = {"endpoint": sidecar.endpoint, "timeout": PATIENCE, "log": str(log)}
        generator = with_sidecar(AsyncGenerator, **vars(target), sidecar=options)
        job = AsyncJob(generator, torch.tensor([prompt(20)]), max_new_tokens=10, sampler=ArgmaxSampler())
        results = [result async for result in job]
        await generator.close()
        return [token for each in results if "token_ids" in each for token in each["token_ids"][0].tolist()]

    assert asyncio.run(serve()) == expected
    assert columns(read_log(log, "round"), "accepted") == [(RIGHT,)] * 3


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_jobs_temperature_is_read_from_its_sampler(target, monkeypatch, is_fused):
    monkeypatch.setattr(custom, "fused_sampler_enable", is_fused)
    samplers = {0.0: ArgmaxSampler(), 0.5: ComboSampler(temperature=0.5, top_k=9), 1.0: ComboSampler()}
    with Run(Generator(**vars(target))) as run:
        for temperature, sampler in samplers.items():
            assert (
                Request(run.add("job", [1], 1, sampler=sampler).jobs["job"], "", True).temperature
                == temperature
            )


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"hidden_size": 64}, "hidden size of 64, and the target's is 32"),
        ({"target_layers": 9}, "layer count of 9"),
        ({"tap_layers": (0, 2)}, "taps layer 0, and exllamav3 doesn't export the embeddings"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, sidecar, info, message):
    sidecar.restart(CheckedDrafter(**info))
    with pytest.raises(ValueError, match=message):
        with_sidecar(Generator, **vars(target), sidecar=sidecar.endpoint)


def test_an_exllamav3_with_another_interface_is_refused_by_what_it_lacks(target, monkeypatch):
    read = interface.getsource
    monkeypatch.setattr(
        interface, "getsource", lambda module: read(module).replace("draft_confidence_len", "cap")
    )
    monkeypatch.setitem(interface.NAMES, "exllamav3.moved", "Job")
    with pytest.raises(
        ValueError, match=r"lacks draft_confidence_len in \S+generator; exllamav3.moved \(No module"
    ):
        with_sidecar(Generator, **vars(target))

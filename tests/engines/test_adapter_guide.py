"""The example and the figures of docs/adapters.md."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dspark.client import Client
from dspark.drafter.checks.synthetic import V41_FLASH
from support.fake_drafter import BLOCK, VOCAB, WIDTH, FakeDrafter, Output
from support.logs import read_log
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()
RELEASED = (Path(__file__).parents[1] / "release" / "files" / "adapters.md").read_text()
PROMPT = list(range(100, 120))


def continued(tokens, length, count):
    """The toy language: a token follows from the three before it and its position."""
    tokens = list(tokens)
    for position in range(length, length + count):
        tokens.append((sum(tokens[-3:]) + position) % VOCAB)
    return tokens[-count:]


class ToyTarget:
    hidden_size, vocab_size, layers = WIDTH // 2, VOCAB, 2

    def __init__(self):
        self.tokens, self.passes = [], 0

    def forward(self, tokens, layers):
        self.passes += 1
        logits = np.zeros((len(tokens), VOCAB))
        for row, token in enumerate(tokens):
            self.tokens.append(token)
            logits[row, continued(self.tokens, len(self.tokens), 1)] = 1
        return logits, [np.outer(tokens, np.ones(self.hidden_size)) for _ in layers]

    def keep(self, length):
        del self.tokens[length:]


class TwoRightDrafter(FakeDrafter):
    """Its first two drafts are right, if its window, anchor and position are."""

    def draft(self, slots, anchors, last_positions, *_):
        [slot], [anchor], [last] = slots, anchors, last_positions
        rows = self._windows[slot].rows
        ids = np.array([continued([int(rows[last - 1][0]), int(rows[last][0]), anchor], last + 2, BLOCK)])
        ids[:, 2] = (ids[:, 2] + 1) % VOCAB
        return Output(ids, np.ones(ids.shape), np.ones(ids.shape))


def examples_of(page):
    namespace = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    return SimpleNamespace(**namespace)


@pytest.fixture(params=[PAGE, RELEASED], ids=["today", "0.1.0"])
def examples(request):
    return examples_of(request.param)


@pytest.mark.parametrize(("max_model_len", "passes"), [(1000, 1 + 10), (len(PROMPT), 1 + 29)])
def test_the_example_gives_the_targets_text_with_drafts_and_without(examples, max_model_len, passes):
    target, drafter = ToyTarget(), TwoRightDrafter(max_model_len=max_model_len)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        client.wait_ready(PATIENCE)
        assert examples.generate(target, client, "one", PROMPT, 30) == continued(PROMPT, len(PROMPT), 30)
    assert target.passes == passes


def test_the_example_decodes_without_a_sidecar(monkeypatch):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    with ipc_endpoint() as absent, Client(absent, 0.01) as client:
        answer = examples_of(PAGE).generate(ToyTarget(), client, "one", PROMPT, 5)
    assert answer == continued(PROMPT, len(PROMPT), 5)


def test_the_shadow_example_scores_each_position(examples, tmp_path):
    with ThreadSidecar(TwoRightDrafter()) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        answer = examples.shadow_generate(ToyTarget(), client, tmp_path / "log", PROMPT, 8)
    assert answer == continued(PROMPT, len(PROMPT), 8)
    assert [line["accepted"] for line in read_log(tmp_path / "log", "round")] == [2] * 6 + [1]


def test_the_link_table_follows_from_the_drafters_sizes():
    row_bytes = 2 * len(V41_FLASH.tap_layers) * V41_FLASH.hidden_size
    assert f"{row_bytes:,} bytes" in PAGE
    for gigabits in (1, 10, 25):
        times = [8e3 * rows * row_bytes / (gigabits * 1e9) for rows in (6, 48, V41_FLASH.window)]
        assert f"|{gigabits} Gbit/s|" + "".join(f"{time:.2f} ms|" for time in times) in PAGE

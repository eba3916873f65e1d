"""What is copied, when a copy is preferred, and what the log says of it."""

import random

import pytest

from dspark.client import Draft, Status
from dspark.engines import lookup
from dspark.engines.log.records import Unasked
from dspark.engines.lookup import Choice, Lookup
from dspark.tools.bench.lookup import measure

NO_REPLY = Unasked("no_drafter")


def reply(ids, confidence, **fields):
    return Draft(Status.OK, ids, [confidence] * len(ids), **fields)


@pytest.mark.parametrize(
    ("text", "copy"),
    [
        ([], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 7, 0, 0, 1, 8, 0, 9, 1], [8, 0, 9]),  # the latest occurrence wins
        ([5, 1, 7, 1, 8, 5, 1], [7, 1, 8]),  # unless an earlier one is longer
        ([4, 5, 4], [5, 4, 5]),
        ([4, 4], [4, 4, 4]),
    ],
)
def test_what_is_copied(text, copy):
    assert list(Lookup(text).choose(NO_REPLY, 3).ids) == copy


def searched(text):
    for size in lookup._SIZES:
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * 4)[:4]
    return []


@pytest.mark.parametrize("vocabulary", [2, 5, 30])
def test_the_index_agrees_with_a_search_however_the_text_arrives(vocabulary):
    luck, text, index = random.Random(vocabulary), [], Lookup()
    while len(text) < 400:
        piece = luck.choices(range(vocabulary), k=luck.choice([0, 1, 1, 2, 7]))
        text += piece
        index.extend(piece)
        assert (len(index), list(index.choose(NO_REPLY, 4).ids)) == (len(text), searched(text))


def test_colliding_hashes_copy_nothing():
    assert hash((-1,)) == hash((-2,))
    assert Lookup([-1, 5, -2]).choose(NO_REPLY, 3) == Choice()


SHORT, LONG = [9, 1, 2, 3, 4, 8, 9], [*range(10, 20), 1, 2, 3, 4, *range(10, 20)]


@pytest.mark.parametrize(
    ("text", "drafts", "source"),
    [
        (SHORT, reply([5, 6, 7], 0.8), "drafter"),
        (SHORT, reply([5, 6, 7], 0.1), "lookup"),
        (LONG, reply([5, 6, 7], 0.6), "lookup"),
        ([7, 8, 9, 1, 2, 3, 7, 8, 9], reply([5, 6, 7], 0.99), "drafter"),
        (LONG, reply([1, 2, 3], 0.1), "drafter"),  # the same drafts are the sidecar's
        (SHORT, reply([5, 6, 7], 0.5), "drafter"),
        (SHORT, reply([1, 2, 7], 0.5), "lookup"),  # agreement lengthens the match
        (SHORT, Draft(Status.TIMEOUT), "lookup"),
    ],
)
def test_the_choice_weighs_match_length_against_confidence(text, drafts, source):
    choice = Lookup(text).choose(drafts, 3)
    assert (choice.source, choice.ids) == (source, [1, 2, 3] if source == "lookup" else drafts.ids)
    assert len(choice.confidences) == 3
    assert all(0 < each < 1 for each in choice.confidences)


def test_no_drafts_are_wanted():
    assert Lookup(LONG).choose(reply([5], 0.5), 0) == Choice()


@pytest.mark.parametrize("first", [0.1, 0.3, 0.5, 0.9])
def test_sampled_drafts_have_no_say_in_the_choice(first):
    replies = [
        Draft(Status.OK, ids, [first, later, later], candidate_ids=[ids] * 3)
        for ids in ([1, 2, 3], [1, 2, 7], [5, 6, 7])
        for later in (0.01, 0.99)
    ]
    assert len({Lookup(SHORT).choose(each, 3).source for each in replies}) == 1


def test_the_benchmark_finds_memory_linear():
    small, large = (row for row in measure((200, 3200), repeats=1)["cases"] if row["text"] == "random")
    assert 0.5 < large["bytes_per_token"] / small["bytes_per_token"] < 2

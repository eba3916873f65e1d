"""Step messages with faults in their fields, their bytes and their framing."""

import copy

import msgpack

from .fake_drafter import random_taps
from .wire import entry


def nested(levels):
    return [nested(levels - 1)] if levels else 0


TAPS = random_taps(2)
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 5, 64, 2**31, 2**63, 2**64 - 1, -(2**63), 1.0, float("nan")),
    *("", "a", "step", "bye", "hello", "float16", "\0\n\u202e", "x" * 300, b"", b"a", bytes(16)),
    *([], [[]], [None], ["a"] * 65, [{}], {}, {"a": {}}, msgpack.ExtType(5, b"x"), msgpack.Timestamp(1)),
    *(
        nested(5),
        nested(6),
        nested(7),
        nested(8),
        [0] * 1025,
        ["x" * 300, 1],
        [1, "x" * 300],
        float("inf"),
        -0.5,
        33,
    ),
]
_OPTIONAL = ("extra", b"extra", "margins", "temperature", "seed", "top_k")
_LATER = {
    "seconds_left": [0, 1e-4, 60],
    "sent_at": [0, -5.5, 1e9],
    "share": [True],
    "offset": [None, None, 0, 64],
}


def mutated_message(rng, client, *, later_fields=False):
    """`later_fields` are those that the first release doesn't know."""
    entries = [
        entry(rng.choice("abc"), TAPS, rng.randrange(9), 1, open=True) for _ in range(rng.randrange(4))
    ]
    for each, _ in entries[1:]:
        each |= rng.choice([{}, {"temperature": 0.5, "seed": 1}])
    header = client.header("step", entries=[each for each, _ in entries], release=["a"], depth=5, n_out=3)
    frames = [frame for _, frame in entries]
    if later_fields:
        header |= {name: rng.choice(values) for name, values in _LATER.items()}
        frames = frames if header["offset"] is None else []
    for _ in range(rng.choice([0, 1, 1, 2, 2, 5])):
        fields = rng.choice([header, *(each for each, _ in entries)])
        name = rng.choice([*fields, *_OPTIONAL])
        fields[name] = copy.copy(rng.choice(ODD_VALUES))
        if rng.random() < 0.2:
            del fields[name]
    frames.insert(0, msgpack.packb(header))
    for _ in range(rng.choice([0, 0, 1, 3])):
        index = rng.randrange(len(frames))
        frame, at = frames[index], rng.randrange(len(frames[index]) + 1)
        frames[index : index + 1] = rng.choice(
            [
                [frame[:at] + rng.randbytes(1) + frame[at + 1 :]],
                [frame[:at] + rng.randbytes(rng.randrange(9)) + frame[at:]],
                [frame[:at]],
                [frame[:at], frame[at:]],
                [rng.randbytes(len(frame))],
            ]
        )
    return frames

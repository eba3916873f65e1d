"""Acceptance logs written by hand, or drawn from a drafter whose true chances are known."""

import json

import numpy as np

IDENTITY = "f00d"


def line(kind, run="r", **fields):
    return {"v": 1, "type": kind, "run": run, **fields}


def run_line(mode="shadow", **fields):
    return line("run", **{"mode": mode, "engine": "test", "drafter": IDENTITY, "calibration": None, **fields})


def round_line(request, position, accepted=0, confidences=(), offered=None, status="ok", **fields):
    offered = len(confidences) if offered is None else offered
    outcome = {"confidences": list(confidences), "offered": offered, "accepted": accepted, "status": status}
    return line("round", request=request, position=position, **outcome, **fields)


def end_line(request, position, **fields):
    return line("end", request=request, position=position, reason="stop", **fields)


def as_text(lines):
    return "".join(json.dumps(each) + "\n" for each in lines)


def write_log(path, lines):
    path.write_text(as_text(lines))
    return path


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def drawn_rounds(requests=30, rounds=40, block=3, *, mean=1.0, serve=sigmoid, start=20, seed=0, **fields):
    """Shadow rounds and ends. `mean` is of the true logits, and `serve` makes confidences of them."""
    random, lines = np.random.default_rng(seed), []
    for number in range(requests):
        name = f"{seed}-{number}"
        logits = random.normal(mean, 1.5, (rounds, block))
        matched = (random.random(logits.shape) < sigmoid(logits)).cumprod(1).sum(1).tolist()
        for step, confidences in enumerate(serve(logits).tolist()):
            offered = min(block, rounds - step)
            lines.append(
                round_line(name, start + step, min(matched[step], offered), confidences, offered, **fields)
            )
        lines.append(end_line(name, start + rounds, run=fields.get("run", "r")))
    return lines

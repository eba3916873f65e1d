"""`dspark bench vllm` against a scripted server. tests/vllm runs it against the real one."""

import json
from contextlib import contextmanager

import pytest

from dspark.engines import CostTable
from dspark.protocol.scrapes import ScrapeServer
from dspark.tools.bench import deployment
from support.commands import run


def pass_seconds(rows):
    return 0.01 + 0.001 * rows


@contextmanager
def serving(monkeypatch, most=5, running=0, drafts_a_call=0, key=None):
    """It starts one prompt a step, which makes that step slow. Each line that it sends sets the clock."""
    times, drafts = [], [0]
    monkeypatch.setattr(deployment, "perf_counter", lambda: times.pop(0))

    def complete(body):
        waiting, left, now = list(range(len(body["prompt"]))), {}, 0.0
        drafts[0] += drafts_a_call
        while waiting or left:
            if waiting and len(left) < most:
                left[waiting.pop(0)], now = body["max_tokens"], now + 1
            now += pass_seconds(len(left))
            for index in left:
                times.append(now)
                yield f"data: {json.dumps({'choices': [{'index': index, 'token_ids': [7]}]})}\n\n"
            left = {index: count - 1 for index, count in left.items() if count > 1}
        yield "data: [DONE]\n\n"

    def answer(environ, start_response):
        is_allowed = key is None or environ.get("HTTP_AUTHORIZATION") == f"Bearer {key}"
        start_response("200 OK" if is_allowed else "401 Unauthorized", [])
        if environ["PATH_INFO"] == "/v1/completions":
            body = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
            return ["".join(complete(body)).encode()]
        metrics = f"vllm:num_requests_running {running}\n{deployment._DRAFTS} {drafts[0]}\n"
        return [(metrics if environ["PATH_INFO"] == "/metrics" else '{"data": [{"id": "m"}]}').encode()]

    server = ScrapeServer("127.0.0.1:0", answer)
    try:
        yield server.url
    finally:
        server.close()


@pytest.mark.parametrize(("most", "rows", "measured"), [(5, 384, 5), (4, 384, 4), (64, 20, 20)])
def test_the_table_has_the_passes_without_their_prompts(monkeypatch, tmp_path, most, rows, measured):
    with serving(monkeypatch, most) as url:
        result = run("bench", "vllm", f"{url}/v1/", "--out", tmp_path / "costs", "--rows", rows, "--steps", 4)
    table = CostTable.load(tmp_path / "costs")
    assert table.batched
    assert table.verify_seconds == pytest.approx([pass_seconds(size + 1) for size in range(measured)])
    assert ("--max-num-seqs" in result.stderr) == (measured < rows)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"running": 3}, "3 other requests"),
        ({"drafts_a_call": 5}, "is speculating"),
        ({"most": 1}, "never decoded two requests together"),
        ({"key": "k"}, "401: set VLLM_API_KEY"),
    ],
)
def test_a_deployment_that_would_give_wrong_costs_is_refused(monkeypatch, tmp_path, state, cause):
    with serving(monkeypatch, **state) as url, pytest.raises((ValueError, OSError), match=cause):
        run("bench", "vllm", url, "--out", tmp_path / "costs")
    assert not (tmp_path / "costs").exists()


def test_it_sends_the_key(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    with serving(monkeypatch, key="k") as url:
        assert run("bench", "vllm", url, "--out", tmp_path / "costs", "--rows", 2).exit_code == 0

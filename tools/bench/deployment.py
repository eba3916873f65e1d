"""What a pass of a running `vllm serve` costs, by its rows. It is timed from outside, over HTTP.

A verify pass of B requests and k drafts has B(k + 1) rows, each with its own logits. So has a decode pass of
that many requests, which any deployment can be made to run.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from statistics import median
from time import perf_counter
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ...engines.costs import CostTable
from ...protocol.reading import MIB

_PATIENCE = 300.0  # seconds for a line; a large batch's prompts come first
_PROMPT_IDS = 3, 32  # any vocabulary has these
_DRAFTS = "vllm:spec_decode_num_draft_tokens_total"
_BUSY = "vllm:num_requests_running", "vllm:num_requests_waiting"

Arrivals = list[tuple[float, int]]  # of one stream: when, and its tokens so far


class Deployment:
    def __init__(self, url: str, model: str | None) -> None:
        if "://" not in url:
            url = f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"{url} is not an HTTP address, such as http://127.0.0.1:8000")
        self._url, self._random = url.rstrip("/").removesuffix("/v1"), np.random.default_rng(0)
        with self._open("/v1/models") as reply:
            self._model = model or json.loads(reply.read(MIB))["data"][0]["id"]

    def metrics(self) -> dict[str, float]:
        """Summed over their labels."""
        totals: dict[str, float] = {}
        with self._open("/metrics") as reply:
            for family in text_string_to_metric_families(reply.read(64 * MIB).decode()):
                for sample in family.samples:
                    totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def stream(self, requests: int, context: int, tokens: int) -> list[Arrivals]:
        """Sampled, so that a mixture of experts sees varied text."""
        prompts = self._random.integers(*_PROMPT_IDS, (requests, context)).tolist()
        body = {"model": self._model, "prompt": prompts, "max_tokens": tokens, "temperature": 1.0}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        streams: list[Arrivals] = [[] for _ in prompts]
        with self._open("/v1/completions", body) as reply:
            while line := reply.readline(64 * MIB):
                if line.startswith(b"data: {"):
                    now, chunk = perf_counter(), json.loads(line[6:])
                    if "error" in chunk:
                        raise ValueError(f"it answered {chunk['error']}")
                    for choice in chunk["choices"]:
                        seen = streams[choice["index"]]
                        seen.append((now, len(choice["token_ids"] or ()) + (seen[-1][1] if seen else 0)))
            if any(not seen or seen[-1][1] != tokens for seen in streams):
                raise ValueError("its answers ended early")
        return streams

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        data = json.dumps(body).encode() if body else None
        request = Request(url := self._url + path, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=_PATIENCE) as reply:
                yield reply
        except HTTPError as error:
            advice = "set VLLM_API_KEY" if error.code == 401 else error.read(1000).decode(errors="replace")
            raise OSError(f"{url} answered {error.code}: {advice}") from None
        except (OSError, HTTPException) as error:
            raise OSError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{url} does not answer as vLLM does: {error}") from None


def time_passes(
    deployment: Deployment, most_rows: int, context: int, steps: int, show: Callable[[int, float], None]
) -> dict[int, float]:
    """Seconds by rows, up to `most_rows` or as many requests as the deployment runs at once."""
    before = deployment.metrics()
    if busy := sum(before.get(name, 0) for name in _BUSY):
        raise ValueError(f"the deployment has {busy:.0f} other requests; measure one that is idle")
    deployment.stream(1, context, min(steps, 8))  # warms it up
    if deployment.metrics().get(_DRAFTS, 0) > before.get(_DRAFTS, 0):
        raise ValueError("the deployment is speculating; measure it without that, or in shadow mode")
    seconds: dict[int, float] = {}
    for rows in _ladder(most_rows):
        together, step = _time_pass(deployment, rows, context, steps)
        if step is None and max(seconds, default=0) < together < rows:
            rows, step = together, _time_pass(deployment, together, context, steps)[1]
            most_rows = rows
        if step is not None:
            seconds[rows] = step
            show(rows, step)
        if step is None or rows == most_rows:
            break
    if len(seconds) < 2:
        raise ValueError("the deployment never decoded two requests together; raise its --max-num-seqs")
    return seconds


def as_table(seconds: dict[int, float], context: int) -> CostTable:
    passes = np.interp(np.arange(1, max(seconds) + 1), list(seconds), list(seconds.values()))
    return CostTable(passes.round(7).tolist(), context=context, batched=True)


def _ladder(most: int) -> list[int]:
    steps = (base << power for power in range(most.bit_length()) for base in (1, 3))
    return sorted({most, *(rows for rows in steps if rows < most)})


def _time_pass(deployment: Deployment, rows: int, context: int, steps: int) -> tuple[int, float | None]:
    """How many requests ran at once, and a step's seconds while all did, if they did for long enough."""
    for tokens in (2 * steps, 8 * steps):  # the first may be over before the last has its prompt read
        streams = deployment.stream(rows, context, tokens)
        start, end = max(seen[0][0] for seen in streams), min(seen[-1][0] for seen in streams)
        # A stream's last token is left out, since others may have ended a step earlier.
        within = [[each for each in seen[:-1] if start <= each[0] <= end] for seen in streams]
        if all(seen and 2 * (seen[-1][1] - seen[0][1]) >= steps for seen in within):
            return rows, median((seen[-1][0] - seen[0][0]) / (seen[-1][1] - seen[0][1]) for seen in within)
    return sum(seen[0][0] < end for seen in streams), None

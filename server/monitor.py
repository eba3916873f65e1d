"""The HTTP side of a sidecar: /metrics, /healthz and /readyz. It is up while the drafter still loads."""

from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app

from ..protocol.scrapes import ScrapeServer
from .metrics import Metrics


class Monitor(ScrapeServer):
    def __init__(self, address: str) -> None:
        self._metrics: Metrics | None = None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._metrics_app = make_wsgi_app(self._registry)
        super().__init__(address, self._answer)

    def watch(self, metrics: Metrics) -> None:
        self._registry.register(metrics)
        self._metrics = metrics

    def _answer(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        path, state = environ["PATH_INFO"], self._metrics.state if self._metrics else "loading"
        if path == "/metrics":
            return self._metrics_app(environ, start_response)
        passes = {"/healthz": state != "stuck", "/readyz": state == "serving"}.get(path)
        code = {True: "200 OK", False: "503 Service Unavailable", None: "404 Not Found"}[passes]
        start_response(code, [("Content-Type", "text/plain")])
        return [b"try /metrics, /healthz or /readyz\n" if passes is None else f"{state}\n".encode()]

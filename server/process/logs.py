"""The sidecar's log on stderr: text for people, or a JSON object a line for a collector."""

import json
import logging
from datetime import UTC, datetime

from ...protocol.text import make_logs_harmless

_JSON_VERSION = 1


class _JsonFormatter(logging.Formatter):
    def __init__(self, replica: int | None) -> None:
        super().__init__()
        self._replica = replica

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "v": _JSON_VERSION,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "replica": self._replica,
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def replica_label(replica: int | None) -> str:
    return "" if replica is None else f"replica {replica}: "


def start_logging(level: str, format: str, replica: int | None) -> None:
    handler = logging.StreamHandler()
    if format == "json":
        handler.setFormatter(_JsonFormatter(replica))
        logging.getLogger().handlers = [handler]  # for other libraries' records, and Python's warnings
        logging.captureWarnings(True)
    else:
        handler.setFormatter(
            logging.Formatter(f"%(asctime)s %(levelname)s {replica_label(replica)}%(message)s")
        )
    ours = logging.getLogger("dspark")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(level.upper())
    make_logs_harmless()

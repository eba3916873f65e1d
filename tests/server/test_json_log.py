"""`--log-format json`."""

import json
import logging
import warnings

import pytest

from dspark.server.process.logs import start_logging
from support.commands import run


@pytest.fixture(autouse=True)
def _restored_logging(monkeypatch):
    for logger in (logging.getLogger(), logging.getLogger("dspark")):
        for name in ("handlers", "propagate"):
            monkeypatch.setattr(logger, name, getattr(logger, name))
    level, factory = logger.level, logging.getLogRecordFactory()
    yield
    logger.setLevel(level)
    logging.setLogRecordFactory(factory)
    logging.captureWarnings(False)


def test_every_record_is_one_object_on_one_line(capsys):
    start_logging("info", "json", 1)
    logging.getLogger("dspark.server").info("request %s", 'a\n{"level": "error"}\x1b[2J')
    logging.getLogger("dspark.server").error("fault", exc_info=ZeroDivisionError("cause"))
    logging.getLogger("a.library").warning("its own")
    warnings.showwarning(UserWarning("careful"), UserWarning, "file.py", 1)
    named, fault, other, warning = map(json.loads, capsys.readouterr().err.splitlines())
    assert (named["level"], named["replica"]) == ("info", 1)
    assert named["message"] == 'request a\n{"level": "error"}\\x1b[2J'
    assert fault["exception"] == "ZeroDivisionError: cause"
    assert (other["logger"], warning["logger"]) == ("a.library", "py.warnings")


def test_a_failed_start_is_json_too():
    result = run("serve", "demo", "--log-format", "json", "--idle-timeout", 0)
    line = json.loads(result.stderr)
    assert (result.exit_code, line["level"]) == (1, "error")
    assert "idle timeout" in line["message"]

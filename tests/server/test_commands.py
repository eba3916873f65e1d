"""`dspark serve`, `stats` and `keygen` as an operator meets them."""

import os
import re
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dspark.client import Client, Step
from dspark.drafter.checks.synthetic import DENSE_TINY
from dspark.server import Server
from dspark.server.monitor import Monitor
from dspark.server.process import replica, supervisor
from support.checkpoints import write_tiny_checkpoint
from support.commands import run, run_json
from support.fake_drafter import PROGRAM, WIDTH, FakeDrafter, Sequence, random_taps
from support.sidecar import ANY_PORT, PATIENCE, ProcessSidecar, ThreadSidecar, fetch, ipc_endpoint, wait_until


@pytest.fixture
def planned(monkeypatch):
    """Runs `dspark serve` until it would bind and load, and returns each replica's settings."""

    def plan(*arguments):
        plans = []
        monkeypatch.setattr(
            supervisor, "serve", lambda *given: plans.extend(supervisor.plan_replicas(*given)) or 0
        )
        assert run("serve", *arguments).exit_code == 0
        return plans

    return plan


def test_options_come_from_flags_or_the_environment(planned, monkeypatch):
    env = {
        "DSPARK_CHECKPOINT": "demo",
        "DSPARK_SLOTS": "3",
        "DSPARK_DEPTHS": "5, 4",
        "DSPARK_SELF_CHECK": "0",
        "DSPARK_WINDOW": "512",
        "DSPARK_TAP_IDS": "output",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    [plan] = planned("--slots", 9, "--block-layout", "mask", "--target", "org/model")
    given = {"window": 512, "tap_ids": "output", "block_layout": "mask", "target": "org/model", "slots": 9}
    assert plan.loading.items() >= given.items()
    assert (plan.checkpoint, plan.depths, plan.self_check) == ("demo", [4, 5], False)
    assert (plan.bind, plan.insecure, plan.metrics) == ("tcp://127.0.0.1:5599", False, None)


@pytest.mark.parametrize(("block", "first_draft_row"), [(7, 0), (15, 0), (8, 1)])
def test_the_served_lengths_follow_the_drafter(planned, tmp_path, block, first_draft_row):
    checkpoint = write_tiny_checkpoint(
        tmp_path, DENSE_TINY, dense=True, block_size=block, first_draft_row=first_draft_row
    )
    options = "--device", "cpu", "--batch-sizes", 1, "--n-outs", 3, "--window", 24, "--no-self-check"
    drafter = replica._load(*planned(checkpoint, *options))
    assert drafter.has_graph(1, block, 3)
    assert drafter.has_graph(1, block, block - first_draft_row)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        info = client.wait_ready()
        [draft] = client.step([Step("a", random_taps(4, width=info.tap_width), 0, 1)])
    assert (info.depths, info.window) == ((block - 1, block), 24)
    assert len(draft.ids) == block - first_draft_row


def test_a_window_larger_than_any_message_arrives_whole():
    width, window = 1024, 9000
    with (
        ThreadSidecar(FakeDrafter(slots=1, width=width, window=window)) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        limits = client.wait_ready().limits
        assert window > limits.max_rows
        assert 4 * width * window > limits.max_message_bytes
        sequence = Sequence("long", width=width, window=window)
        assert [sequence.step(client, rows) for rows in (window + 50, 3)] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("binds", "expected"),
    [
        ([], ["tcp://127.0.0.1:5599", "tcp://127.0.0.1:5600"]),
        (["--bind", "ipc:///run/a b"], ["ipc:///run/a b.0", "ipc:///run/a b.1"]),
        (["--bind", "tcp://localhost:7", "--bind", "ipc://a"], ["tcp://127.0.0.1:7", "ipc://a"]),
    ],
)
def test_each_device_gets_its_own_addresses(planned, binds, expected):
    plans = planned("demo", "--device", "cuda:0, cuda:1", "--metrics", 9000, *binds)
    assert [plan.bind for plan in plans] == expected
    assert [(plan.device, plan.metrics) for plan in plans] == [
        ("cuda:0", "127.0.0.1:9000"),
        ("cuda:1", "127.0.0.1:9001"),
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--bind", "5599"], "expected tcp://HOST:PORT or ipc://PATH"),
        (["--bind", "tcp://127.0.0.1:99999"], "ports end at 65535"),
        (["--bind", "ipc:///no/such/folder/socket"], "cannot bind .*No such file"),
        (["--bind", "ipc:///" + "x" * 200], "bytes long"),
        (["--bind", "ipc://a,ipc://b"], "2 addresses for 1 device"),
        (["--bind", "ipc://a,ipc://a", "--device", "cpu,cpu"], "twice"),
        (["--depths", "4;5"], "--depths takes positive integers"),
        (["--batch-sizes", "0"], "--batch-sizes takes positive integers"),
        (["--calibration", "absent.json"], "cannot read the calibration absent.json"),
        (["--metrics", "high"], "bad metrics address"),
        (["--idle-timeout", "nan"], "idle timeout"),
        (["--grace", "-1"], "the grace must be"),
        (["--grace", "nan"], "the grace must be"),
        (["--bind", ANY_PORT, "--key", "absent", "--allow", "absent"], "absent"),
    ],
)
def test_a_bad_option_is_one_line_before_anything_loads(arguments, cause, monkeypatch):
    monkeypatch.setattr(supervisor, "run_replica", lambda *_: pytest.fail("it went on to load"))
    with pytest.raises((ValueError, OSError), match=cause) as raised:
        run("serve", "demo", *arguments)
    assert "\n" not in str(raised.value)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"^cannot bind tcp://127.0.0.1:{port}: it is in use$"):
            run("serve", "demo", "--bind", f"tcp://127.0.0.1:{port}")
        with pytest.raises(OSError, match=f"^cannot serve metrics on {port}: .*in use$"):
            Monitor(str(port))


def test_health_and_readiness_follow_the_server():
    def codes():
        return [fetch(monitor.url + path)[0] for path in ("/healthz", "/readyz")]

    with closing(Monitor("0")) as monitor, Server(FakeDrafter(), ANY_PORT) as server:
        assert codes() == [200, 503]
        monitor.watch(server.metrics)
        assert codes() == [200, 200]
        server.metrics.ticked_at = float("-inf")
        assert codes() == [503, 503]
        server.stop()
        assert codes() == [200, 503]


def test_stats_shows_the_counters():
    with ThreadSidecar(FakeDrafter(slots=1)) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        assert "none yet" in run("stats", sidecar.endpoint).stdout
        assert [Sequence(name).step(client) for name in "ab"] == ["ok", "full"]
        table = run("stats", sidecar.endpoint).stdout
    assert re.search(r"rounds\W+1 ok, 1 full", table)
    assert re.search(r"slots in use\W+1 of 1", table)
    with pytest.raises(OSError, match="no answer from"):
        run("stats", sidecar.endpoint, "--timeout", 0.01)


def test_a_keyed_sidecar_from_start_to_sigterm(tmp_path):
    server, engine = (run_json("keygen", tmp_path / name) for name in ("s", "e.key"))
    env = os.environ | {
        "DSPARK_KEY": server["secret"],
        "DSPARK_ALLOW": engine["public"],
        "DSPARK_METRICS": "0",
    }
    with (
        ipc_endpoint() as endpoint,
        ProcessSidecar(WIDTH, endpoint=endpoint, env=env, program=PROGRAM) as sidecar,
    ):
        with Client(endpoint, PATIENCE, server_key=server["public"], client_key=engine["secret"]) as client:
            sequence = Sequence("private-id")
            sequence.step(client, 20)
            client.step([sequence.next(anchor=None), sequence.next(position=50)])
            keys = ("--server-key", server["public"], "--client-key", engine["secret"])
            stats = run_json("stats", endpoint, "--timeout", PATIENCE, *keys)
            _, text = fetch(sidecar.ready[0]["metrics"] + "/metrics")
        assert sidecar.stop() == 0
        assert not Path(endpoint.removeprefix("ipc://")).exists()
    assert re.search(rf"ready on {endpoint}.*stopped\n$", sidecar.log(), re.S)
    assert (stats["rounds"]["ok"], stats["rounds"]["partial"], stats["inserts"]) == (1, 1, 1)

    families = text_string_to_metric_families(text)
    samples = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert samples["dspark_rounds_total", "partial"] == samples["dspark_slots_used",] == 1
    assert samples["dspark_batch_size_bucket", "1.0"] == samples["dspark_replay_seconds_count",] == 2
    assert samples["dspark_step_seconds_bucket", "+Inf"] == 3
    assert "private-id" not in text
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    assert {name for name in re.findall(r"# TYPE (dspark_\w+)", text) if f"`{name}" not in manual} == set()


def test_a_device_fault_exits_with_its_own_code():
    with ProcessSidecar("faulty", program=PROGRAM) as sidecar, Client(sidecar.endpoint, 0.1) as client:
        sequence = Sequence("a")
        wait_until(lambda: sequence.step(client) == "ok" or sidecar.process.poll() is not None)
        assert sidecar.process.poll() == 70
    assert "ZeroDivisionError" in sidecar.log()


@pytest.mark.slow
def test_replicas_end_with_a_killed_supervisor_and_import_nothing_from_its_folder(tmp_path, monkeypatch):
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    program = (
        sys.executable,
        "-c",
        f"import sys, runpy; del sys.path[0]; runpy.run_path({PROGRAM[-1]!r}, None, '__main__')",
    )
    with (
        ipc_endpoint() as endpoint,
        ProcessSidecar(WIDTH, endpoint=endpoint, replicas=2, program=program) as sidecar,
    ):
        sidecar.kill()
        wait_until(lambda: sidecar.log().count("stopped\n") == 2)
        assert not any(Path(endpoint.removeprefix("ipc://")).parent.iterdir())


@pytest.mark.slow
def test_a_replica_that_cannot_start_stops_the_rest(tmp_path):
    checkpoint = write_tiny_checkpoint(tmp_path)
    command = [
        sys.executable,
        "-m",
        "dspark.tools",
        "serve",
        checkpoint,
        "--device",
        "cpu,gpu",
        "--bind",
        ANY_PORT,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE)
    assert result.returncode == 1
    assert re.search("error: replica 1: .*'gpu'", result.stderr)

"""Real clients and servers on a scripted clock. A server's batches take time, in parallel with the rest."""

from collections import deque
from contextlib import ExitStack
from types import SimpleNamespace

import zmq

from dspark.client import Client
from dspark.client.links.resolver import Resolver
from dspark.protocol.endpoints import parse_endpoint
from dspark.protocol.messages import pack_header
from dspark.server import Server

from .fake_drafter import DRAFTED, FakeDrafter
from .sidecar import ANY_PORT

TICK = 0.001
POOL = "dns+tcp://pool.test:5599"


def script_clocks(monkeypatch, of_clients, of_servers):
    for module in ("client", "dispatcher", "links.link", "links.pool"):
        monkeypatch.setattr(f"dspark.client.{module}.monotonic", of_clients)
    for module in ("server", "scheduler", "rounds"):
        monkeypatch.setattr(f"dspark.server.{module}.monotonic", of_servers)


class Socket:
    """Stands in for a link's. `outbound` holds whole messages, and `arrived` the replies to be read."""

    def __init__(self):
        self.outbound, self.arrived, self._frames = [], [], []

    def send(self, frame, flags):
        self._frames.append(bytes(frame))
        if not flags & zmq.SNDMORE:
            self.outbound.append(self._frames)
            self._frames = []

    def recv(self, flags, copy):
        if not self.arrived:
            raise zmq.Again
        return zmq.Frame(self.arrived.pop(0))

    def close(self, linger=0):
        """Whatever was on its way stays so, which is the harder case."""


class Host:
    """A server whose batch of n takes `cost(n)` seconds, and each row that it inserts `row_cost`."""

    def __init__(self, world, port, cost, row_cost, sizes):
        self.endpoint, self.cost, self.row_cost = f"tcp://127.0.0.1:{port}", cost, row_cost
        self.clock, self.is_paused, self.batches, self.sockets = 0.0, False, [], []
        self._world, self._cleanup, self._sizes = world, ExitStack(), sizes
        self._replies, self._dealers = deque(), {}
        self.start()

    def start(self, **changes):
        self.stop()
        drafter = self.drafter = FakeDrafter(**self._sizes | changes)
        drafter.before_draft, drafter.before_insert = self._draft, self._insert
        self.server = self._cleanup.enter_context(Server(drafter, ANY_PORT))
        self.server._socket.bind("inproc://host")
        self.server._send = lambda peer, reply: self._replies.append((self.clock, peer, pack_header(reply)))

    def stop(self):
        self._cleanup.close()
        self.server, self._dealers = None, {}

    def drain(self, grace=20.0):
        """As on SIGTERM. `server` is None once it has gone."""
        self.clock, self._world.running = max(self.clock, self._world.now), self
        self.server.drain(grace)

    @property
    def requests(self):
        """The ids of those that have a slot."""
        sessions = self.server._sessions.by_token.values() if self.server else ()
        return {name.rpartition("#")[0] for session in sessions for name in session.requests}

    def tick(self, now):
        while self._replies and self._replies[0][0] <= now:
            _, peer, reply = self._replies.popleft()
            self.sockets[int(peer)].arrived.append(reply)
        if self.server and not self.is_paused and self.clock <= now:
            self.clock, self._world.running = now, self
            has_news = False
            for number, socket in enumerate(self.sockets):
                while socket.outbound:
                    self._dealer(number).send_multipart(socket.outbound.pop(0))
                    has_news = True
            if has_news or self.server._scheduler.has_work or self.server._sessions.is_draining:
                self.server._turn()
            if self.server.metrics.is_stopping:
                self.server._drain.finish()
                self.stop()

    def _dealer(self, number):
        if number not in self._dealers:
            dealer = self._cleanup.enter_context(self.server._socket.context.socket(zmq.DEALER))
            dealer.routing_id, dealer.linger = b"%d" % number, 0
            dealer.connect("inproc://host")
            self._dealers[number] = dealer
        return self._dealers[number]

    def _draft(self, slots):
        self.batches.append(len(slots))
        self.clock += self.cost(len(slots))

    def _insert(self, rows):
        self.clock += self.row_cost * rows


class World(ExitStack):
    def __init__(self, monkeypatch):
        super().__init__()
        self.now, self.hosts, self.running = 1000.0, [], None
        self._listed, self._resolvers = [], []
        monkeypatch.setattr("dspark.client.links.resolver.look_up", lambda name: self._listed)
        monkeypatch.setattr(Resolver, "start", lambda each: self._resolvers.append(each) or each.look())
        monkeypatch.setattr("dspark.server.server._TICK", 0)  # a turn with nothing to read must not wait
        # The servers' clocks have another origin, as on other machines.
        script_clocks(monkeypatch, lambda: self.now, lambda: (self.running.clock if self.running else 0) + 77)
        monkeypatch.setattr("dspark.client.links.link.dial", self._dial)
        monkeypatch.setattr("dspark.protocol.memory.PIPE_BYTES", 0)  # a pipe would not wait for the clock
        stand_in = SimpleNamespace(Context=zmq.Context, ZMQError=zmq.ZMQError, zmq_poll=self._poll)
        monkeypatch.setattr("dspark.client.links.pool.zmq", stand_in)
        monkeypatch.setattr("dspark.client.links.pool.sleep", lambda seconds: self.sleep(max(seconds, TICK)))

    def host(self, cost=lambda requests: 0.002, row_cost=0.0, **sizes):
        self.hosts.append(host := Host(self, len(self.hosts) + 1, cost, row_cost, sizes))
        self.callback(host.stop)
        return host

    def list(self, hosts):
        """From now on these are the addresses of POOL, as every client learns at once."""
        self._listed = [parse_endpoint(host.endpoint) for host in hosts]
        for resolver in self._resolvers:
            resolver.look()

    def client(self, timeout=0.05, endpoints=None, **options):
        endpoints = endpoints or [host.endpoint for host in self.hosts]
        client = self.enter_context(Client(endpoints, timeout, **options))
        client.wait_ready()
        return client

    def sleep(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for host in self.hosts:
                host.tick(self.now)

    def step(self, client, sequences, rows=2, gap=0.02, **options):
        """One call and the target's pass. Any drafts must be right. Returns the statuses; sets `waited`."""
        started = self.now
        drafts = client.step([each.next(rows) for each in sequences], **options)
        self.waited = self.now - started
        self.sleep(gap)
        return checked(drafts, [each.expected for each in sequences])

    def _dial(self, context, endpoint, keys):
        self.hosts[endpoint.port - 1].sockets.append(socket := Socket())
        return socket

    def _poll(self, sockets, milliseconds):
        for _ in range(milliseconds):
            if any(socket.arrived for socket, _ in sockets):
                break
            self.sleep(TICK)
        else:
            self.now += 1e-9  # or rounding could leave a deadline forever just ahead
        return [(socket, 1) for socket, _ in sockets if socket.arrived]


def checked(drafts, expected):
    for draft, wanted in zip(drafts, expected, strict=True):
        assert (draft.status, draft.ids) == (wanted if draft.status in DRAFTED else (draft.status, []))
    return [str(draft.status) for draft in drafts]

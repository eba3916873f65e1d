"""A client written from CONTRACT.md alone, and servers and links that misbehave."""

import selectors
import socket as sockets
import threading
import time

import msgpack
import zmq

_PATIENCE_MS = 60_000


class RawClient:
    """It uses nothing of the package: only pyzmq and msgpack."""

    def __init__(self, endpoint, *, hello=True, context=None, **socket_options):
        self.socket = (context or zmq.Context.instance()).socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": _PATIENCE_MS, **socket_options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)
        self.last_id, self.session = 0, None
        if hello:
            self.hello()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def hello(self):
        reply = self.call("hello")
        self.session, self.info = reply["session"], reply["info"]

    def header(self, op, **fields):
        self.last_id += 1
        return {"v": 1, "op": op, "id": self.last_id, "session": self.session, **fields}

    def send(self, op, frames=(), **fields):
        self.socket.send_multipart([msgpack.packb(self.header(op, **fields)), *frames])

    def receive(self):
        return msgpack.unpackb(self.socket.recv_multipart()[0])

    def call(self, op, frames=(), **fields):
        self.send(op, frames, **fields)
        return self.receive()

    def send_step(self, *entries, **fields):
        """Each entry is a pair from `entry`."""
        self.send("step", [frame for _, frame in entries], entries=[each for each, _ in entries], **fields)

    def step(self, *entries, **fields):
        self.send_step(*entries, **fields)
        reply = self.receive()
        assert (reply["id"], reply["status"]) == (self.last_id, "ok"), reply
        return reply["results"]

    def stats(self):
        return self.call("stats")["stats"]


def entry(request, taps, position, anchor=None, **fields):
    """An entry's map and its frame. `taps` is an array: float32, unless `dtype` says otherwise."""
    described = {"request": request, "position": position, "rows": len(taps), "dtype": "float32"}
    return {**described, "anchor": anchor, **fields}, taps.tobytes()


class _Background:
    def _start(self):
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()


class Relay(_Background):
    """Stands between one client and a server, and records the client's headers in `seen`.

    `on_reply(reply)` returns what the client gets in its place: a list of headers or of raw frames.
    """

    def __init__(self, server):
        self.seen, self.on_reply = [], lambda reply: [reply]
        self._front = zmq.Context.instance().socket(zmq.ROUTER)
        self._back = zmq.Context.instance().socket(zmq.DEALER)
        self.endpoint = f"tcp://127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"
        self._back.connect(server)
        self._start()

    def entries(self):
        return [each for header in self.seen for each in header.get("entries", ())]

    def _run(self):
        while not self._stopped.is_set():
            readable = zmq.select([self._front, self._back], [], [], 0.02)[0]
            if self._front in readable:
                peer, *frames = self._front.recv_multipart()
                self.seen.append(msgpack.unpackb(frames[0]))
                self._back.send_multipart(frames)
            if self._back in readable:
                honest = msgpack.unpackb(self._back.recv())
                is_farewell = honest.keys() == {"v", "id", "status"}
                for reply in [] if is_farewell else self.on_reply(honest):
                    self._front.send_multipart(
                        [peer, reply if type(reply) is bytes else msgpack.packb(reply)]
                    )
        self._front.close(0)
        self._back.close(0)


class SlowLink(_Background):
    """A TCP proxy on loopback that carries `rate` bytes a second."""

    def __init__(self, server, rate):
        self._port, self._rate = int(server.rpartition(":")[2]), rate
        self._listening = sockets.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listening.getsockname()[1]}"
        self._start()

    def _run(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._listening, selectors.EVENT_READ)
            while not self._stopped.is_set():
                for key, _ in selector.select(0.02):
                    if key.fileobj is self._listening:
                        self._accept(selector)
                    elif key.fileobj.fileno() >= 0 and not self._carry(key.fileobj, key.data):
                        for end in (key.fileobj, key.data):
                            selector.unregister(end)
                            end.close()
            for key in list(selector.get_map().values()):
                key.fileobj.close()

    def _accept(self, selector):
        near, _ = self._listening.accept()
        try:
            far = sockets.create_connection(("127.0.0.1", self._port))
        except OSError:
            near.close()
            return
        for end, other in ((near, far), (far, near)):
            end.setsockopt(sockets.IPPROTO_TCP, sockets.TCP_NODELAY, 1)
            selector.register(end, selectors.EVENT_READ, other)

    def _carry(self, source, sink):
        try:
            data = source.recv(1 << 18)
            time.sleep(len(data) / self._rate)
            sink.sendall(data)
        except OSError:
            return False
        return bool(data)

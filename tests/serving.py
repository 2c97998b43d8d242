"""Servers and clients for the tests. All of them are on this machine's own sockets."""

import json
import shlex
import socket
import struct
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import surestep as ss
from surestep.serving.clients import surestep_client
from tests.helpers import ROOT

CLIENTS = ROOT / "src/surestep/serving/clients"
QUICK = {"batch_size": 64, "hidden": (8,), "critic_epochs": 1}
POLE = {"box": 4}, {"discrete": 2}
OK, DONE, ERROR = 64, 65, 66


def private_address():
    return f"unix:/tmp/surestep-test-{uuid.uuid4().hex[:12]}"


@contextmanager
def clients(address, *behaviours, **options):
    """Each is a function of a connection, in a thread. Gives the errors that they met."""
    errors = []

    def behave(behaviour):
        try:
            with surestep_client.connect(address, **options) as server:
                behaviour(server)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=behave, args=[each], daemon=True) for each in behaviours]
    for thread in threads:
        thread.start()
    yield errors
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def serve_to(*behaviours, call=ss.serve, **settings):
    """What `serve` returns, and its rows."""
    address, rows = private_address(), []
    if "policy" not in settings:
        settings.setdefault("callback", lambda row, _: rows.append(row))
    with clients(address, *behaviours) as errors:
        result = call(listen=address, quiet=True, max_time=100, **settings)
    assert not errors
    return result, rows


def steady(length=5, name=None, truncated=True, action=POLE[1], reward=1):
    """A client whose episodes have a fixed length. It observes their steps so far."""

    def behave(server):
        policy = server.declare({"box": 1}, action, name)
        while True:
            for step in range(length):
                policy.act([step], reward)
            policy.end([length], reward, truncated)

    return behave


def script(code, name="simulator.py"):
    """The command for a Python simulator that has `server` and the shared `policy`."""
    lines = "\n".join(f"    {line}" for line in code.strip().splitlines())
    Path(name).write_text(
        f"import os, sys, time, subprocess\nsys.path.append({str(CLIENTS)!r})\n"
        "import surestep_client\nwith surestep_client.connect() as server:\n"
        f"    policy = server.declare({{'box': 1}}, {{'discrete': 2}})\n{lines}\n"
    )
    return f"{shlex.quote(sys.executable)} -S {name}"


# Frames as docs/protocol.md gives them, without the code under test.


def frame(kind, body=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return struct.pack("<IB", len(body), kind) + body


def hello(**more):
    return frame(1, {"protocol": 1, **more})


def declare(observation=POLE[0], action=POLE[1], **more):
    return frame(2, {"observation": observation, "action": action, **more})


def step(observation=(0, 0, 0, 0), reward=0, flags=0, agent=0, number=0, mask=b""):
    body = struct.pack(f"<IIBd{len(observation)}d", number, agent, flags, reward, *observation)
    return frame(3, body + mask)


def report(name, value, agent=0):
    return frame(4, struct.pack("<IId", 0, agent, value) + name)


class Raw:
    """A client in the server's own thread, which turns the service until it has its replies."""

    def __init__(self, service):
        self._service, self._held = service, b""
        path = service.address.removeprefix("unix:")
        if path == service.address:
            self.socket = socket.create_connection(("127.0.0.1", int(path.rpartition(":")[2])))
        else:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(path)
        self.socket.setblocking(False)

    def send(self, content):
        rest = memoryview(content)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                self._service.poll()
            except ConnectionError:
                return

    def reply(self):
        """Its kind and body, or None once the server has hung up."""
        for _ in range(2000):
            if len(self._held) >= 5:
                size, kind = struct.unpack_from("<IB", self._held)
                if len(self._held) >= 5 + size:
                    body, self._held = self._held[5 : 5 + size], self._held[5 + size :]
                    return kind, body
            try:
                if not (received := self.socket.recv(2**20)):
                    return None
                self._held += received
            except BlockingIOError:
                self._service.poll()
            except ConnectionError:
                return None
        raise AssertionError("no reply came")

    def ask(self, *frames):
        """The last reply. Each frame is sent once the one before has been answered."""
        for each in frames:
            self.send(each)
            reply = self.reply()
        return reply

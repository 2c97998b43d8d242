"""A client for `surestep serve`, protocol 1. It needs only Python 3.7 and its standard library.

    with surestep_client.connect() as server:  # left quietly when the run is over
        policy = server.declare({"box": 4}, {"discrete": 2})
        action = policy.act(observation, reward)
        ...
        policy.end(observation, reward, truncated=False)

MIT licence.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import struct
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

PROTOCOL = 1
DEFAULT_ADDRESS = "127.0.0.1:7433"
_HELLO, _DECLARE, _STEP, _REPORT, _LEAVE, _OK, _DONE = 1, 2, 3, 4, 5, 64, 65
_TERMINATED, _TRUNCATED = 1, 2
_HEADER = struct.Struct("<IB")
_LARGEST_REPLY = 2**24


class Done(BaseException):
    """The run is over. It is no Exception, so a simulator's `except Exception` lets it through."""


class ServerError(Exception):
    """The server refused this client, or could not be reached."""


def connect(address: str | None = None, token: str | None = None, patience: float = 30) -> Server:
    """By default, as SURESTEP_ADDRESS and SURESTEP_TOKEN say. It tries for `patience` seconds."""
    address = address or os.environ.get("SURESTEP_ADDRESS") or DEFAULT_ADDRESS
    deadline = time.monotonic() + patience
    while True:
        try:
            return Server(_socket_to(address), token or os.environ.get("SURESTEP_TOKEN"))
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ServerError(f"No surestep server answers at {address}: {error}") from None
            time.sleep(0.1)


class Server:
    """One connection, for one thread."""

    def __init__(self, connection: socket.socket, token: str | None) -> None:
        self._socket, self._replies = connection, connection.makefile("rb")
        self._is_done = False
        copy = os.environ.get("SURESTEP_COPY")
        hello = {"protocol": PROTOCOL, "token": token, "copy": int(copy) if copy else None}
        try:
            self.ask([(_HELLO, json.dumps(hello).encode())])
        except Done:
            pass  # the next message hears of it, where `with` can catch it
        except ServerError:
            self.close()
            raise

    def declare(
        self, observation: Mapping[str, Any], action: Mapping[str, Any], name: str | None = None
    ) -> Policy:
        """The spaces of the shared policy, or of the one of that name."""
        declaration = {"policy": name, "observation": observation, "action": action}
        text = json.dumps(declaration, default=lambda array: array.tolist())
        (reply,) = self.ask([(_DECLARE, text.encode())])
        return Policy(self, struct.unpack("<4I", reply), json.loads(text))

    def ask(self, messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
        """Send them all at once, and return their replies."""
        if self._is_done:
            raise Done
        frames = b"".join(_HEADER.pack(len(body), kind) + body for kind, body in messages)
        try:
            self._socket.sendall(frames)
        except OSError:
            while True:  # it has hung up, so this raises: with its reason, if it gave one
                self._reply()
        return [self._reply() for _ in messages]

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> bool:
        self.close()
        return isinstance(error, Done)

    def _reply(self) -> bytes:
        size, kind = _HEADER.unpack(self._read(_HEADER.size))
        if size > _LARGEST_REPLY:
            raise ServerError("What answers there is no surestep server.")
        body = self._read(size)
        if kind == _DONE:
            self._is_done = True
            raise Done
        if kind != _OK:
            raise ServerError(body.decode(errors="replace"))
        return body

    def _read(self, size: int) -> bytes:
        try:
            content = self._replies.read(size)
        except OSError:
            content = b""
        if len(content) < size:
            raise ServerError("The connection to the surestep server was lost.")
        return content


class Policy:
    """An agent is any hashable name. A reward is for that agent's previous action."""

    def __init__(self, server: Server, sizes: Sequence[int], spaces: Mapping[str, Any]) -> None:
        self._server, self._spaces = server, spaces
        self._number, self._observation_size, action_size, self._mask_size = sizes
        self._step = struct.Struct(f"<IIBd{self._observation_size}d")
        self._action = struct.Struct(f"<{action_size}d")
        self._agents: dict[Hashable, int] = {}
        self._unused_numbers = itertools.count()
        self._lasting_numbers: dict = {}

    def act(
        self,
        observation: Any,
        reward: float = 0,
        agent: Hashable = 0,
        mask: Any = None,
        report: Mapping[str, float] | None = None,
    ) -> Any:
        """The next action. An agent's first call begins its episode, and its report is ignored."""
        given = {agent: observation}, {agent: reward}, {agent: mask}, {agent: report}
        return self.act_all(*given)[agent]

    def act_all(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, float] | None = None,
        masks: Mapping[Any, Any] | None = None,
        reports: Mapping[Any, Mapping[str, float] | None] | None = None,
    ) -> dict[Any, Any]:
        """The actions of several agents, in one round trip."""
        rewards, masks = rewards or {}, masks or {}
        for agent in observations:
            if rewards and agent in self._agents and agent not in rewards:
                raise ValueError(f"rewards has none for the agent {agent!r}, which has acted.")
        for agent in masks.keys() - observations.keys():
            raise ValueError(f"masks has one for the agent {agent!r}, which has no observation.")
        told = [
            frame
            for agent, report in (reports or {}).items()
            if agent in self._agents
            for frame in self._reports_of(agent, report)
        ]
        steps = [
            self._step_of(agent, 0, rewards.get(agent, 0), observation, masks.get(agent))
            for agent, observation in observations.items()
        ]
        replies, space = iter(self._server.ask(told + steps)[len(told) :]), self._spaces["action"]
        return {
            agent: _shaped(space, iter(self._action.unpack(next(replies))))
            for agent in observations
        }

    def end(
        self,
        observation: Any,
        reward: float,
        truncated: bool = False,
        agent: Hashable = 0,
        report: Mapping[str, float] | None = None,
    ) -> None:
        """An episode's last step. Pass `truncated` for a time limit. `report` is logged."""
        if agent not in self._agents:
            raise ValueError(f"The agent {agent!r} has no episode to end. Pass agent= as to act.")
        last = self._step_of(agent, _TRUNCATED if truncated else _TERMINATED, reward, observation)
        reports = self._reports_of(agent, report)
        del self._agents[agent]
        self._server.ask([*reports, last])

    def leave(self, agent: Hashable = 0) -> None:
        """Give an episode up with no last step. It counts as truncated."""
        if agent in self._agents:
            self._server.ask([(_LEAVE, struct.pack("<II", self._number, self._agents.pop(agent)))])

    def _reports_of(
        self, agent: Hashable, report: Mapping[str, float] | None
    ) -> list[tuple[int, bytes]]:
        who = self._number, self._agents[agent]
        return [
            (_REPORT, struct.pack("<IId", *who, value) + name.encode())
            for name, value in (report or {}).items()
        ]

    def _step_of(
        self, agent: Hashable, flags: int, reward: float, observation: Any, mask: Any = None
    ) -> tuple[int, bytes]:
        numbers = _counted(self._spaces["observation"], observation, self._observation_size)
        allowed = [] if mask is None else _counted({}, mask, self._mask_size, "mask")
        if agent not in self._agents:
            number = next(self._unused_numbers) % 2**32
            if self._spaces["action"].get("shared_noise"):  # it is renewed when a number returns
                number = self._lasting_numbers.setdefault(agent, number)
            self._agents[agent] = number
        step = self._step.pack(self._number, self._agents[agent], flags, reward, *numbers)
        return _STEP, step + bytes(map(bool, allowed))


def _socket_to(address: str) -> socket.socket:
    if address.startswith("tcp://"):
        address = address[6:]
    if not (address.startswith("unix:") or "/" in address):
        host, _, port = address.rpartition(":")
        if not port.isdigit():
            raise ServerError(f"An address is HOST:PORT, a port, or unix:PATH; got {address!r}.")
        connection = socket.create_connection((host.strip("[]") or "127.0.0.1", int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection
    path = address[5:] if address.startswith("unix:") else address
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("\0" + path[1:] if path.startswith("@") else path)
    except OSError:
        connection.close()
        raise
    return connection


def _counted(space: Mapping[str, Any], value: Any, size: int, what: str = "observation") -> list:
    numbers = _flat(space, value)
    if len(numbers) != size:
        raise ValueError(f"The {what} has {len(numbers)} numbers, and its space has {size}.")
    return numbers


def _flat(space: Mapping[str, Any], value: Any) -> list:
    if "dict" in space:
        return [x for key, part in space["dict"].items() for x in _flat(part, value[key])]
    if "tuple" in space:
        return [x for i, part in enumerate(space["tuple"]) for x in _flat(part, value[i])]
    if hasattr(value, "tolist"):
        value = value.tolist()
    numbers: list = list(value) if isinstance(value, (list, tuple, range)) else [value]
    if numbers and (isinstance(numbers[0], (list, tuple)) or hasattr(numbers[0], "tolist")):
        return [x for row in numbers for x in _flat(space, row)]
    return numbers


def _shaped(space: Mapping[str, Any], numbers: Iterator[float]) -> Any:
    """A discrete action is an int. The other arrays are flat lists."""
    if "discrete" in space:
        return int(next(numbers))
    if "dict" in space:
        return {key: _shaped(part, numbers) for key, part in space["dict"].items()}
    if "tuple" in space:
        return tuple(_shaped(part, numbers) for part in space["tuple"])
    given = space.get("box", space.get("multi_binary", space.get("multi_discrete")))
    counts, size = given if isinstance(given, list) else [given], 1
    for count in counts:
        size *= count
    taken = itertools.islice(numbers, len(counts) if "multi_discrete" in space else size)
    is_real = "box" in space and space.get("dtype", "float").startswith("float")
    return list(taken if is_real else map(int, taken))

"""The socket that clients connect to, and the token that they need.

The connections. One thread serves them all, and never waits for any one of them.
"""

import errno
import ipaddress
import os
import re
import secrets
import selectors
import socket
import stat
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from surestep.errors import InputError, brief, log
from surestep.serving.protocol import Kind, Refused, frame
from surestep.serving.session import BatcherFor, ClientSession
from surestep.settings.serving import DEFAULT_ADDRESS, Serving

TOKEN_VARIABLE = "SURESTEP_TOKEN"
_TOKEN = re.compile(r"[!-~]{8,256}")
_HOST_AND_PORT = re.compile(r"(?:tcp://)?(?:\[(.+)\]:|([^:\[\]]*):)?([0-9]{1,5})")


class Listener:
    """`address` is how a client reaches it."""

    def __init__(self, settings: Serving, token: str | None) -> None:
        self.token, self._file, wanted = _token(settings, token), "", settings.listen
        if wanted is None and settings.launch:
            # A name in no folder, so that even `kill -9` leaves nothing. The token guards it.
            wanted = f"unix:@surestep-{secrets.token_hex(8)}" if sys.platform == "linux" else "0"
            self.token = self.token or secrets.token_urlsafe(24)
        wanted = wanted or DEFAULT_ADDRESS
        try:
            self.socket = self._unix(wanted) if wanted.startswith("unix:") else self._tcp(wanted)
        except (OSError, UnicodeError) as error:
            reason = os.strerror(errno.EADDRINUSE) if _is_taken(error) else error
            raise InputError(
                f"Cannot listen at {wanted} ({reason}). Try another --listen."
            ) from None
        self.socket.setblocking(False)

    def close(self) -> None:
        self.socket.close()
        if self._file:
            with suppress(OSError):
                os.unlink(self._file)

    def _tcp(self, wanted: str) -> socket.socket:
        parts = _HOST_AND_PORT.fullmatch(wanted)
        if not parts or int(parts[3]) > 65_535:
            raise InputError(
                f"listen must be HOST:PORT, a port, or unix:PATH; got {brief(wanted)}."
            )
        host = parts[1] or parts[2] or "127.0.0.1"
        found = socket.getaddrinfo(host, int(parts[3]), type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        number = ipaddress.ip_address(place[0])
        if not (number.is_loopback or self.token):
            raise InputError(
                f"Other machines can reach {wanted}, so it needs a token. "
                f"Set {TOKEN_VARIABLE}, or pass --token-file."
            )
        listening = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        host = socket.gethostname() if number.is_unspecified else str(number)
        self.address = f"{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        return listening

    def _unix(self, wanted: str) -> socket.socket:
        self.address, path = wanted, wanted.removeprefix("unix:")
        if not hasattr(socket, "AF_UNIX"):
            raise OSError("this system has no Unix sockets")
        is_file = not path.startswith("@")
        if is_file:
            _remove_if_stale(path)
        listening = socket.socket(socket.AF_UNIX)
        try:
            listening.bind(path if is_file else f"\0{path[1:]}")
            if is_file:
                self._file = path
                os.chmod(path, 0o600)  # before `listen`, so that no other user has connected
            listening.listen(socket.SOMAXCONN)
        except OSError:
            listening.close()
            raise
        return listening


def _is_taken(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EADDRINUSE


def _remove_if_stale(path: str) -> None:
    """A server that was killed leaves its socket's file behind."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file of that name exists, and is no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _token(settings: Serving, given: str | None) -> str | None:
    if given is None and settings.token_file:
        try:
            with Path(settings.token_file).open("rb") as file:
                given = file.read(4096).decode("utf-8-sig", "replace").strip()
        except OSError as error:
            raise InputError(f"Cannot read {settings.token_file}: {error.strerror}.") from None
    token = os.environ.get(TOKEN_VARIABLE) or None if given is None else given
    if token is None:
        return None
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise InputError("A token is 8 to 256 ASCII characters, without spaces.")
    if token in (settings.launch or ""):
        raise InputError(
            "The launch command holds the token, which would be written to the run folder. "
            f"Each copy finds it in {TOKEN_VARIABLE}."
        )
    return token


WAIT_SECONDS = 0.05
READ_BYTES, MAX_UNREAD_BYTES = 2**16, 16 * 2**20
# A host that has gone silent is probed after a minute, and given up after two more.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
SPARE_FILES = 64
WARNINGS_AT_ONCE, SECONDS_PER_WARNING = 20, 10.0


class Client:
    def __init__(self, connection: socket.socket, name: str, session: ClientSession) -> None:
        self.socket, self._name, self.session = connection, name, session
        self.unsent = bytearray()
        self.events = selectors.EVENT_READ
        self.silent_since = time.monotonic()  # its connection; after its hello, any traffic

    @property
    def name(self) -> str:
        copy = self.session.copy
        return self._name if copy is None else f"Simulator {copy}"


class Server:
    def __init__(
        self,
        listener: Listener,
        settings: Serving,
        step_timeout: float | None,
        batcher_for: BatcherFor,
    ) -> None:
        self._listener, self._batcher_for = listener, batcher_for
        self._hello_timeout, self._step_timeout = settings.hello_timeout, step_timeout
        self.max_clients = min(settings.max_clients, _most_files() - SPARE_FILES)
        self.clients: set[Client] = set()
        self.on_refusal: Callable[[int | None, str], None] = lambda copy, text: None
        self._owed: set[Client] = set()
        self._done_by_the_gone: dict[int | None, Counter[str]] = defaultdict(Counter)
        self._connections = 0
        self._next_warning = 0.0
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener.socket, selectors.EVENT_READ)

    def done_by(self, copy: int, what: str) -> int:
        """Its "steps" or "episodes". A client that gives no number may be any copy."""
        present = [each.session for each in self.clients]
        return sum(each.done[what] for each in present if each.copy in (copy, None)) + sum(
            self._done_by_the_gone[each][what] for each in (copy, None)
        )

    def send_replies(self) -> None:
        """Once the desks have filled them."""
        while self._owed:
            client = self._owed.pop()
            replies = client.session.replies
            if len(client.unsent) > MAX_UNREAD_BYTES:
                self._refuse(client, f"left more than {MAX_UNREAD_BYTES:,} bytes of replies unread")
                continue
            client.unsent += b"".join(replies)
            replies.clear()
            self._send(client)

    def receive(self) -> None:
        for key, events in self._selector.select(WAIT_SECONDS):
            if (client := key.data) is None:
                self._accept()
            elif events & selectors.EVENT_READ:
                self._read(client)
            else:
                self._send(client)

    def drop_the_late(self, now: float) -> None:
        """`now` is from before the last `receive`, so that our own slowness is no client's."""
        for client in list(self.clients):
            silence = now - client.silent_since
            if not client.session.has_said_hello:
                if silence > self._hello_timeout:
                    self._refuse(client, f"did not say hello within {self._hello_timeout:g} s")
            elif self._step_timeout and silence > self._step_timeout and client not in self._owed:
                self._refuse(
                    client, f"was silent past the step timeout of {self._step_timeout:g} s"
                )

    def close(self, kind: Kind, text: str) -> None:
        for client in list(self.clients):
            self._part(client, frame(kind, text.encode(errors="replace")))
        self._selector.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, place = self._listener.socket.accept()
            except OSError:  # none is left, or it has gone again
                return
            self._connections += 1
            name = f"Client {self._connections}"
            connection.setblocking(False)
            if isinstance(place, tuple):
                name += f" from {place[0]}"
                _tune(connection)
            client = Client(
                connection, name, ClientSession(self._listener.token, self._batcher_for)
            )
            self.clients.add(client)
            self._selector.register(connection, client.events, client)
            if len(self.clients) > self.max_clients:
                return self._refuse(client, f"is one more than the limit of {self.max_clients:,}")

    def _read(self, client: Client) -> None:
        try:
            received = client.socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        session = client.session
        try:
            if received:
                session.hear(received)
            elif session.reader.held:
                raise Refused("hung up in the middle of a frame")
            else:
                return self._lose(client)
        except Refused as refusal:
            return self._refuse(client, str(refusal))
        if session.replies:
            self._owed.add(client)
        elif session.has_said_hello:  # a large frame comes in pieces
            client.silent_since = time.monotonic()

    def _send(self, client: Client) -> None:
        client.silent_since = time.monotonic()
        try:
            del client.unsent[: client.socket.send(client.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            return self._lose(client)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
        if events != client.events:
            client.events = events
            self._selector.modify(client.socket, events, client)

    def _lose(self, client: Client) -> None:
        if count := client.session.episodes_under_way:
            episodes = "Its episode counts" if count == 1 else f"Its {count:,} episodes count"
            self._warn(f"{client.name} has gone. {episodes} as truncated.")
        self._part(client)

    def _refuse(self, client: Client, reason: str) -> None:
        self._warn(f"{client.name} is dropped: it {reason}.")
        if client.session.has_said_hello:
            self.on_refusal(client.session.copy, f"It {reason}.")
        self._part(client, frame(Kind.ERROR, f"This client {reason}.".encode(errors="replace")))

    def _part(self, client: Client, farewell: bytes = b"") -> None:
        session = client.session
        session.end()
        self._done_by_the_gone[session.copy] += session.done
        self.clients.remove(client)
        self._owed.discard(client)
        self._selector.unregister(client.socket)
        with client.socket, suppress(OSError):
            for reply in session.replies:
                if not reply:  # the farewell stands in for this one and the rest
                    break
                client.unsent += reply
            client.socket.send(client.unsent + farewell)
            # Closing with bytes unread resets the connection, which may lose the farewell.
            client.socket.shutdown(socket.SHUT_WR)
            client.socket.recv(16 * READ_BYTES)

    def _warn(self, text: str) -> None:
        """Whoever reaches the port must not be able to fill the log."""
        now = time.monotonic()
        due = max(self._next_warning, now)
        if due - now < WARNINGS_AT_ONCE * SECONDS_PER_WARNING:
            self._next_warning = due + SECONDS_PER_WARNING
            log.warning(text)


def _tune(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _most_files() -> int:
    """A checkpoint must still find a free descriptor."""
    if sys.platform == "win32":
        return 512  # what its `select` takes
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit

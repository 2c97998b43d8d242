"""The listening socket and the clients' connections.

One thread serves all the connections, and never blocks on any one of them.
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

WAIT_SECONDS = 0.05  # the longest that `receive` waits for a message
READ_BYTES, MAX_UNREAD_BYTES = 2**16, 16 * 2**20
# A host that has gone silent is probed after a minute, and given up after two more.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
SPARE_FILES = 64  # descriptors that clients may not take, so that a checkpoint still finds one
WARNINGS_AT_ONCE, SECONDS_PER_WARNING = 20, 10.0


class Listener:
    """The socket that clients connect to, with its `address` and the `token` that they need."""

    def __init__(self, settings: Serving, token: str | None) -> None:
        self.token, self._file, wanted = _find_token(settings, token), "", settings.listen
        if wanted is None and settings.launch:
            # An abstract socket has no file for `kill -9` to leave behind. The token guards it.
            wanted = f"unix:@surestep-{secrets.token_hex(8)}" if sys.platform == "linux" else "0"
            self.token = self.token or secrets.token_urlsafe(24)
        wanted = wanted or DEFAULT_ADDRESS
        try:
            listen = self._listen_unix if wanted.startswith("unix:") else self._listen_tcp
            self.socket = listen(wanted)
        except (OSError, UnicodeError) as error:
            is_in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            reason = os.strerror(errno.EADDRINUSE) if is_in_use else error
            raise InputError(
                f"Cannot listen at {wanted} ({reason}). Try another --listen."
            ) from None
        self.socket.setblocking(False)

    def close(self) -> None:
        self.socket.close()
        if self._file:
            with suppress(OSError):
                os.unlink(self._file)

    def _listen_tcp(self, wanted: str) -> socket.socket:
        """Listen at HOST:PORT. An address that other machines can reach needs a token."""
        parts = _HOST_AND_PORT.fullmatch(wanted)
        if not parts or int(parts[3]) > 65_535:
            raise InputError(
                f"listen must be HOST:PORT, a port, or unix:PATH; got {brief(wanted)}."
            )
        host = parts[1] or parts[2] or "127.0.0.1"
        found = socket.getaddrinfo(host, int(parts[3]), type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        ip = ipaddress.ip_address(address[0])
        if not (ip.is_loopback or self.token):
            raise InputError(
                f"Other machines can reach {wanted}, so it needs a token. "
                f"Set {TOKEN_VARIABLE}, or pass --token-file."
            )
        listening = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        host = socket.gethostname() if ip.is_unspecified else str(ip)
        self.address = f"{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        return listening

    def _listen_unix(self, wanted: str) -> socket.socket:
        """Listen at unix:PATH, which only this user may open, or at the abstract unix:@NAME."""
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


class Client:
    """One connection: its socket, its session, and the bytes that have yet to be sent."""

    def __init__(self, connection: socket.socket, name: str, session: ClientSession) -> None:
        self.socket, self._name, self.session = connection, name, session
        self.unsent = bytearray()
        self.events = selectors.EVENT_READ
        self.silent_since = time.monotonic()  # from connecting; after the hello, from any traffic

    @property
    def name(self) -> str:
        simulator = self.session.simulator
        return self._name if simulator is None else f"Simulator {simulator}"


class Server:
    """Moves bytes between the clients' sockets and their sessions, and drops faulty clients.

    `on_refusal` is called with the simulator's number and the reason, when a client that has said
    hello is dropped.
    """

    def __init__(
        self,
        listener: Listener,
        settings: Serving,
        step_timeout: float | None,
        batcher_for: BatcherFor,
    ) -> None:
        self._listener, self._batcher_for = listener, batcher_for
        self._hello_timeout, self._step_timeout = settings.hello_timeout, step_timeout
        self.max_clients = min(settings.max_clients, _max_open_files() - SPARE_FILES)
        self.clients: set[Client] = set()
        self.on_refusal: Callable[[int | None, str], None] = lambda simulator, text: None
        self._pending: set[Client] = set()  # the clients that have replies to be sent
        # The steps and episodes of clients that have gone, by their simulator's number.
        self._past_counts: dict[int | None, Counter[str]] = defaultdict(Counter)
        self._connections = 0
        self._next_warning = 0.0
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener.socket, selectors.EVENT_READ)

    def count_for(self, simulator: int, what: str) -> int:
        """Return the "steps" or "episodes" that a launched simulator has completed so far.

        A client that gives no number may be any simulator, so it counts for all of them.
        """
        counts = [self._past_counts[simulator], self._past_counts[None]]
        sessions = [client.session for client in self.clients]
        counts += [session.counts for session in sessions if session.simulator in (simulator, None)]
        return sum(count[what] for count in counts)

    def send_replies(self) -> None:
        """Send the pending replies. Call this after the batchers have filled them."""
        while self._pending:
            client = self._pending.pop()
            replies = client.session.replies
            if len(client.unsent) > MAX_UNREAD_BYTES:
                self._refuse(client, f"left more than {MAX_UNREAD_BYTES:,} bytes of replies unread")
                continue
            client.unsent += b"".join(replies)
            replies.clear()
            self._send(client)

    def receive(self) -> None:
        """Accept, read and write on whichever sockets are ready within WAIT_SECONDS."""
        for key, events in self._selector.select(WAIT_SECONDS):
            if (client := key.data) is None:
                self._accept()
            elif events & selectors.EVENT_READ:
                self._read(client)
            else:
                self._send(client)

    def drop_silent_clients(self, now: float) -> None:
        """Drop the clients that are past the hello timeout or the step timeout.

        `now` must be from before the last `receive`, so that our own slowness is blamed on no
        client.
        """
        timeout = self._step_timeout
        for client in list(self.clients):
            silence = now - client.silent_since
            if not client.session.has_said_hello:
                if silence > self._hello_timeout:
                    self._refuse(client, f"did not say hello within {self._hello_timeout:g} s")
            elif timeout and silence > timeout and client not in self._pending:
                self._refuse(client, f"was silent past the step timeout of {timeout:g} s")

    def close(self, kind: Kind, text: str) -> None:
        """Disconnect every client, with a last frame of this kind and text."""
        for client in list(self.clients):
            self._disconnect(client, frame(kind, text.encode(errors="replace")))
        self._selector.close()

    def _accept(self) -> None:
        """Accept the waiting connections, and refuse one that passes the limit on clients."""
        while True:
            try:
                connection, address = self._listener.socket.accept()
            except OSError:  # no connection is waiting, or it has closed again
                return
            self._connections += 1
            name = f"Client {self._connections}"
            connection.setblocking(False)
            if isinstance(address, tuple):
                name += f" from {address[0]}"
                _set_tcp_options(connection)
            session = ClientSession(self._listener.token, self._batcher_for)
            client = Client(connection, name, session)
            self.clients.add(client)
            self._selector.register(connection, client.events, client)
            if len(self.clients) > self.max_clients:
                return self._refuse(client, f"is one more than the limit of {self.max_clients:,}")

    def _read(self, client: Client) -> None:
        """Pass what a client has sent to its session, and notice if the client has hung up."""
        try:
            received = client.socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        session = client.session
        try:
            if received:
                session.receive(received)
            elif session.reader.buffer:
                raise Refused("hung up in the middle of a frame")
            else:
                return self._on_hang_up(client)
        except Refused as refusal:
            return self._refuse(client, str(refusal))
        if session.replies:
            self._pending.add(client)
        elif session.has_said_hello:  # a large frame comes in pieces
            client.silent_since = time.monotonic()

    def _send(self, client: Client) -> None:
        """Send as much as the socket takes now, and watch it for room if anything is left."""
        client.silent_since = time.monotonic()
        try:
            del client.unsent[: client.socket.send(client.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            return self._on_hang_up(client)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
        if events != client.events:
            client.events = events
            self._selector.modify(client.socket, events, client)

    def _on_hang_up(self, client: Client) -> None:
        """Forget a client whose connection has ended, with a warning if episodes are cut short."""
        if count := client.session.episodes_under_way:
            episodes = "Its episode counts" if count == 1 else f"Its {count:,} episodes count"
            self._warn(f"{client.name} has gone. {episodes} as truncated.")
        self._disconnect(client)

    def _refuse(self, client: Client, reason: str) -> None:
        """Drop a client, and give the reason to the log, to `on_refusal` and to the client."""
        self._warn(f"{client.name} is dropped: it {reason}.")
        if client.session.has_said_hello:
            self.on_refusal(client.session.simulator, f"It {reason}.")
        text = f"This client {reason}.".encode(errors="replace")
        self._disconnect(client, frame(Kind.ERROR, text))

    def _disconnect(self, client: Client, last_frame: bytes = b"") -> None:
        """End a client's session, send what is ready and `last_frame`, and close its socket."""
        session = client.session
        session.end()
        self._past_counts[session.simulator] += session.counts
        self.clients.remove(client)
        self._pending.discard(client)
        self._selector.unregister(client.socket)
        with client.socket, suppress(OSError):
            for reply in session.replies:
                if not reply:  # it is unfilled, so the last frame replaces it and those after it
                    break
                client.unsent += reply
            client.socket.send(client.unsent + last_frame)
            # Closing with bytes unread resets the connection, which may lose the last frame.
            client.socket.shutdown(socket.SHUT_WR)
            client.socket.recv(16 * READ_BYTES)

    def _warn(self, text: str) -> None:
        """Log a warning at a limited rate, so that whoever reaches the port cannot fill the log."""
        now = time.monotonic()
        due = max(self._next_warning, now)
        if due - now < WARNINGS_AT_ONCE * SECONDS_PER_WARNING:
            self._next_warning = due + SECONDS_PER_WARNING
            log.warning(text)


def _remove_if_stale(path: str) -> None:
    """Remove a socket's file if nothing listens at it, as a killed server leaves it behind."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file of that name exists, and is no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _find_token(settings: Serving, given: str | None) -> str | None:
    """Return the validated token from the argument, the token file or the environment, if any."""
    if given is None and settings.token_file:
        try:
            with Path(settings.token_file).open("rb") as file:
                given = file.read(4096).decode("utf-8-sig", "replace").strip()
        except OSError as error:
            raise InputError(f"Cannot read {settings.token_file}: {error.strerror}.") from None
    token = given if given is not None else (os.environ.get(TOKEN_VARIABLE) or None)
    if token is None:
        return None
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise InputError("A token is 8 to 256 ASCII characters, without spaces.")
    if token in (settings.launch or ""):
        raise InputError(
            "The launch command holds the token, which would be written to the run folder. "
            f"Each simulator finds it in {TOKEN_VARIABLE}."
        )
    return token


def _set_tcp_options(connection: socket.socket) -> None:
    """Make a connection send small frames at once, and notice a host that has gone."""
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _max_open_files() -> int:
    """Return how many file descriptors this process may have open."""
    if sys.platform == "win32":
        return 512  # what its `select` takes
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit

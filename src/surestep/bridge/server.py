"""The connections. One thread serves them all, and never waits for any one of them."""

import selectors
import socket
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress

from surestep.bridge.conversation import Conversation, DeskFor
from surestep.bridge.listening import Listener
from surestep.bridge.protocol import Kind, Refused, frame
from surestep.errors import log
from surestep.settings.serving import Serving

WAIT_SECONDS = 0.05
READ_BYTES, MAX_UNREAD_BYTES = 2**16, 16 * 2**20
# A host that has gone silent is probed after a minute, and given up after two more.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
SPARE_FILES = 64
WARNINGS_AT_ONCE, SECONDS_PER_WARNING = 20, 10.0


class Client:
    def __init__(self, connection: socket.socket, name: str, conversation: Conversation) -> None:
        self.socket, self._name, self.conversation = connection, name, conversation
        self.unsent = bytearray()
        self.events = selectors.EVENT_READ
        self.silent_since = time.monotonic()  # its connection; after its hello, any traffic

    @property
    def name(self) -> str:
        copy = self.conversation.copy
        return self._name if copy is None else f"Simulator {copy}"


class Server:
    def __init__(
        self, listener: Listener, settings: Serving, step_timeout: float | None, desk_for: DeskFor
    ) -> None:
        self._listener, self._desk_for = listener, desk_for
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
        present = [each.conversation for each in self.clients]
        return sum(each.done[what] for each in present if each.copy in (copy, None)) + sum(
            self._done_by_the_gone[each][what] for each in (copy, None)
        )

    def send_replies(self) -> None:
        """Once the desks have filled them."""
        while self._owed:
            client = self._owed.pop()
            replies = client.conversation.replies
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
            if not client.conversation.has_said_hello:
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
            client = Client(connection, name, Conversation(self._listener.token, self._desk_for))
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
        conversation = client.conversation
        try:
            if received:
                conversation.hear(received)
            elif conversation.reader.held:
                raise Refused("hung up in the middle of a frame")
            else:
                return self._lose(client)
        except Refused as refusal:
            return self._refuse(client, str(refusal))
        if conversation.replies:
            self._owed.add(client)
        elif conversation.has_said_hello:  # a large frame comes in pieces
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
        if count := client.conversation.episodes_under_way:
            episodes = "Its episode counts" if count == 1 else f"Its {count:,} episodes count"
            self._warn(f"{client.name} has gone. {episodes} as truncated.")
        self._part(client)

    def _refuse(self, client: Client, reason: str) -> None:
        self._warn(f"{client.name} is dropped: it {reason}.")
        if client.conversation.has_said_hello:
            self.on_refusal(client.conversation.copy, f"It {reason}.")
        self._part(client, frame(Kind.ERROR, f"This client {reason}.".encode(errors="replace")))

    def _part(self, client: Client, farewell: bytes = b"") -> None:
        conversation = client.conversation
        conversation.end()
        self._done_by_the_gone[conversation.copy] += conversation.done
        self.clients.remove(client)
        self._owed.discard(client)
        self._selector.unregister(client.socket)
        with client.socket, suppress(OSError):
            for reply in conversation.replies:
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

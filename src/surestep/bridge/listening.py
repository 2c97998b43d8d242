"""The socket that clients connect to, and the token that they need."""

import errno
import ipaddress
import os
import re
import secrets
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path

from surestep.errors import InputError, brief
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

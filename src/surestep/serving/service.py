"""The event loop of `serve`, which joins the server, the launcher and the policies' batchers."""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Self, TypeVar

from surestep.errors import InputError
from surestep.serving.batcher import InferenceBatcher
from surestep.serving.launcher import Launcher, check_launch
from surestep.serving.protocol import Kind, SpaceCodec
from surestep.serving.server import WAIT_SECONDS, Listener, Server
from surestep.settings.run import Operation
from surestep.settings.serving import Serving
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

AnyBatcher = TypeVar("AnyBatcher", bound=InferenceBatcher)
MAX_POLICIES = 64


class Service(Generic[AnyBatcher]):
    """A running server with one inference batcher for each policy. The caller drives `poll`.

    It listens as soon as it is constructed. `new_batcher` is called with a policy's name and spaces
    when a client first declares that policy. Leaving the `with` block disconnects the clients and
    ends the launched simulators.
    """

    def __init__(
        self,
        settings: Serving,
        operation: Operation,
        token: str | None,
        new_batcher: Callable[[str, SpaceCodec], AnyBatcher],
    ) -> None:
        check_launch(settings)
        self._settings, self._operation, self._new_batcher = settings, operation, new_batcher
        self.batchers: dict[str, AnyBatcher] = {}
        self.launcher: Launcher | None = None
        self._listener = Listener(settings, token)
        self.address = self._listener.address
        self._server = Server(self._listener, settings, operation.step_timeout, self._batcher_for)
        self._supervised_at, self._is_closed = -math.inf, False
        if (settings.copies or 1) > self._server.max_clients:
            self.__exit__(None, None, None)
            raise InputError(
                f"{settings.copies or 1:,} copies are more than the {self._server.max_clients:,} "
                "clients that max_clients and `ulimit -n` allow."
            )

    def open(
        self, folder: Path | None, seed: int, steps_before: int, *, needs: str | None, quiet: bool
    ) -> None:
        """Launch any simulators, and print the address at which others may connect.

        The simulators' seeds derive from `seed` and `steps_before`, the steps that a resumed run
        has already taken. `Launcher` describes `folder` and `needs`.
        """

        def seed_of(simulator: int, starts: int) -> int:
            rng = rng_for(seed, Purpose.ENVIRONMENT, simulator, steps_before, starts)
            return draw_reset_seed(rng)

        if not quiet and (self._settings.listen or not self._settings.launch):
            print(f"Listening at {self.address}", file=sys.stderr, flush=True)
        if self._settings.launch:
            parts = self._settings, self._operation, self._listener, self._server
            self.launcher = Launcher(*parts, folder, seed_of, needs)

    def poll(self) -> None:
        """Run the event loop once: answer the waiting agents, then briefly wait for messages."""
        for batcher in self.batchers.values():
            batcher.answer()
        self._server.send_replies()
        now = time.monotonic()
        self._server.receive()
        if now - self._supervised_at >= WAIT_SECONDS:
            self._supervised_at = now
            self._server.drop_silent_clients(now)
            if self.launcher:
                self.launcher.supervise()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if isinstance(error, Exception):
                self._server.close(Kind.ERROR, "The server has failed. Its own output says why.")
            else:
                self._server.close(Kind.DONE, "")
        finally:
            self._listener.close()
            if self.launcher:
                self.launcher.close()

    def _batcher_for(self, name: str, codec: SpaceCodec) -> InferenceBatcher:
        """Return a policy's batcher, and create it if no client has declared the policy before."""
        if name not in self.batchers:
            if len(self.batchers) == MAX_POLICIES:
                raise InputError(f"A run has at most {MAX_POLICIES} policies.")
            for other in self.batchers:
                if other.lower() == name.lower():  # on some systems they would share a file
                    raise InputError(f"Its name differs from {other} only in case.")
            self.batchers[name] = self._new_batcher(name, codec)
        return self.batchers[name]

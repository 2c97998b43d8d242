"""One policy's agents, wherever their clients are. All that wait are answered in one pass."""

from dataclasses import dataclass, field

import numpy as np

from surestep.agent import Agent
from surestep.bridge.protocol import Kind, Refused, frame
from surestep.bridge.wire import Wire
from surestep.rollout.actor import Present
from surestep.rollout.journal import Move

MAX_REPORT_NAMES = 64


@dataclass(eq=False, slots=True)
class Seat:
    """One episode of one agent."""

    wire: Wire
    observation: np.ndarray
    blocked: np.ndarray | None = None
    move: Move | None = None  # its last action
    reply: bytearray | None = None  # to be filled, while it waits for the next
    reports: dict[str, float] = field(default_factory=dict)


class Desk:
    """It only acts. Subclasses keep what the actions led to."""

    def __init__(self, agent: Agent, noise: np.random.Generator | None) -> None:
        self.agent, self._noise = agent, noise
        self.waiting: list[Seat] = []
        self._report_names: set[str] = set()

    def begin(self, seat: Seat) -> None:
        """Before its first action."""

    def record(
        self, seat: Seat, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        """What `seat.move` led to."""

    def abandon(self, seat: Seat) -> None:
        """Its episode will have no end."""
        if seat.reply is not None:
            self.waiting.remove(seat)

    def report(self, seat: Seat, name: str, value: float) -> None:
        if name not in self._report_names and len(self._report_names) == MAX_REPORT_NAMES:
            raise Refused(f"reported more than {MAX_REPORT_NAMES} names for one policy")
        self._report_names.add(name)
        seat.reports[name] = value

    def answer(self) -> None:
        seats, self.waiting = self.waiting, []
        if not seats:
            return
        actor = self.agent.actor()
        present = Present(np.array([seat.observation for seat in seats]), actor.state_size)
        for line, seat in enumerate(seats):
            if actor.state_size and seat.move:
                present.states[line] = seat.move.next_state
            if seat.blocked is not None:
                present.block(line, seat.blocked)
        before = present.states
        actions, samples, parameters = actor.act(present, actor.noise(self._noise, len(seats)))
        for line, seat in enumerate(seats):
            chosen = samples[line], parameters[line], present.states[line]
            seat.move = Move(seat.observation, before[line], *chosen)
            assert seat.reply is not None
            seat.reply += frame(Kind.OK, seat.wire.bytes_of(actions[line]))
            seat.reply = None

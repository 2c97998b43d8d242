"""One policy's agents, wherever their clients are. All that wait are answered in one pass."""

from dataclasses import dataclass, field

import numpy as np

from surestep.agent import Agent
from surestep.rollout.trajectories import Decision
from surestep.serving.protocol import Kind, Refused, frame
from surestep.serving.wire import Wire

MAX_REPORT_NAMES = 64


@dataclass(eq=False, slots=True)
class EpisodeSlot:
    """One episode of one agent."""

    wire: Wire
    observation: np.ndarray
    invalid: np.ndarray | None = None
    move: Decision | None = None  # its last action
    reply: bytearray | None = None  # to be filled, while it waits for the next
    reports: dict[str, float] = field(default_factory=dict)


class InferenceBatcher:
    """It only acts. Subclasses keep what the actions led to."""

    def __init__(self, agent: Agent, noise: np.random.Generator | None) -> None:
        self.agent, self._noise = agent, noise
        self.waiting: list[EpisodeSlot] = []
        self._report_names: set[str] = set()

    def begin(self, slot: EpisodeSlot) -> None:
        """Before its first action."""

    def record(
        self, slot: EpisodeSlot, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        """What `seat.move` led to."""

    def abandon(self, slot: EpisodeSlot) -> None:
        """Its episode will have no end."""
        if slot.reply is not None:
            self.waiting.remove(slot)

    def report(self, slot: EpisodeSlot, name: str, value: float) -> None:
        if name not in self._report_names and len(self._report_names) == MAX_REPORT_NAMES:
            raise Refused(f"reported more than {MAX_REPORT_NAMES} names for one policy")
        self._report_names.add(name)
        slot.reports[name] = value

    def answer(self) -> None:
        slots, self.waiting = self.waiting, []
        if not slots:
            return
        actor = self.agent.actor()
        observations = np.array([slot.observation for slot in slots])
        states, invalid = actor.initial_states(len(slots)), None
        if actor.codec.options:
            invalid = np.zeros((len(slots), actor.codec.options), bool)
        for row, slot in enumerate(slots):
            if actor.state_size and slot.move:
                states[row] = slot.move.next_state
            if invalid is not None and slot.invalid is not None:
                invalid[row] = slot.invalid
        output = actor.act(observations, states, invalid, actor.noise(self._noise, len(slots)))
        for row, slot in enumerate(slots):
            slot.move = Decision.of_row(row, observations, states, output)
            assert slot.reply is not None
            slot.reply += frame(Kind.OK, slot.wire.bytes_of(output.actions[row]))
            slot.reply = None

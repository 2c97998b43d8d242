"""Batched inference: all the agents that wait for one policy are answered in one forward pass."""

from dataclasses import dataclass, field

import numpy as np

from surestep.agent import Agent
from surestep.nets.actor import Actor
from surestep.rollout.trajectories import Decision
from surestep.serving.protocol import Kind, Refused, SpaceCodec, frame

MAX_REPORT_NAMES = 64


@dataclass(eq=False, slots=True)
class EpisodeSlot:
    """The state of one episode that an agent of a client is playing.

    Attributes:
        codec: Converts this episode's actions to the bytes that its client expects.
        observation: The latest observation, encoded.
        invalid: The actions that the latest action mask forbids, if a mask was sent.
        decision: The last action, and what it was chosen from. It is None before the first action.
        reply: The empty reply that `answer` is to fill, while the agent waits for an action.
        reports: The values that the client has reported for this episode, by name.
    """

    codec: SpaceCodec
    observation: np.ndarray
    invalid: np.ndarray | None = None
    decision: Decision | None = None
    reply: bytearray | None = None
    reports: dict[str, float] = field(default_factory=dict)


class InferenceBatcher:
    """Chooses the actions of one policy, for episodes that may belong to many clients.

    This class only acts. Subclasses override `begin` and `record` to keep what the actions led to.
    `rng` is the random generator for sampling actions; with None, the actions are the likeliest.
    """

    def __init__(self, agent: Agent, rng: np.random.Generator | None) -> None:
        self.agent, self._rng = agent, rng
        self.waiting: list[EpisodeSlot] = []
        self._report_names: set[str] = set()

    def begin(self, slot: EpisodeSlot) -> None:
        """Note that an episode has begun. This is called before its first action."""

    def record(
        self,
        slot: EpisodeSlot,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Note the outcome of the episode's last action, `slot.decision`."""

    def noise(self, actor: Actor, rows: int) -> np.ndarray | None:
        """Draw the randomness of that many actions."""
        return actor.noise(self._rng, rows)

    def abandon(self, slot: EpisodeSlot) -> None:
        """Drop an episode that will never end, because its agent or its client has left."""
        if slot.reply is not None:
            self.waiting.remove(slot)

    def report(self, slot: EpisodeSlot, name: str, value: float) -> None:
        """Store a named value that the client reports for an episode."""
        if name not in self._report_names and len(self._report_names) == MAX_REPORT_NAMES:
            raise Refused(f"reported more than {MAX_REPORT_NAMES} names for one policy")
        self._report_names.add(name)
        slot.reports[name] = value

    def answer(self) -> None:
        """Choose an action for every waiting episode in one forward pass, and fill the replies."""
        slots, self.waiting = self.waiting, []
        if not slots:
            return
        actor = self.agent.actor()
        observations = np.array([slot.observation for slot in slots])
        states, invalid = actor.initial_states(len(slots)), None
        if actor.codec.options:
            invalid = np.zeros((len(slots), actor.codec.options), bool)
        for row, slot in enumerate(slots):
            if actor.state_size and slot.decision:
                states[row] = slot.decision.next_state
            if invalid is not None and slot.invalid is not None:
                invalid[row] = slot.invalid
        output = actor.act(observations, states, invalid, self.noise(actor, len(slots)))
        for row, slot in enumerate(slots):
            slot.decision = Decision.of_row(row, observations, states, output)
            assert slot.reply is not None
            slot.reply += frame(Kind.OK, slot.codec.bytes_of(output.actions[row]))
            slot.reply = None

"""Batched inference: all the agents that wait for one policy are answered in one forward pass."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from surestep.agent import Agent
from surestep.nets.actor import Actor
from surestep.rollout.trajectories import Decision
from surestep.serving.protocol import Refused, SpaceCodec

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
        agent: The client's number for the agent.
    """

    codec: SpaceCodec
    observation: np.ndarray
    invalid: np.ndarray | None = None
    decision: Decision | None = None
    reply: bytearray | None = None
    reports: dict[str, float] = field(default_factory=dict)
    agent: int = 0


class InferenceBatcher:
    """Chooses the actions of one policy, for episodes that may belong to many clients.

    This class only acts. Subclasses override `begin` and `record` to keep what the actions led to.
    `rng` is the random generator for sampling actions; with None, the actions are the likeliest.
    """

    keeps_decisions = False

    def __init__(self, agent: Agent, rng: np.random.Generator | None) -> None:
        self.agent, self._rng = agent, rng
        self.waiting: list[EpisodeSlot] = []
        self._report_names: set[str] = set()
        # For each declaration that shares it: the present noise, and the agents that have had it.
        self._shared: WeakKeyDictionary[SpaceCodec, tuple[np.ndarray, set[int]]]
        self._shared = WeakKeyDictionary()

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

    def actor(self) -> Actor:
        """Return the policy that answers."""
        return self.agent.actor()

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
        actor = self.actor()
        observations = np.array([slot.observation for slot in slots])
        states, invalid = actor.initial_states(len(slots)), None
        if actor.codec.options:
            invalid = np.zeros((len(slots), actor.codec.options), bool)
        for row, slot in enumerate(slots):
            if actor.state_size and slot.decision:
                states[row] = slot.decision.next_state
            if invalid is not None and slot.invalid is not None:
                invalid[row] = slot.invalid
        noise, rows_of = self.noise(actor, len(slots)), dict[SpaceCodec, list[int]]()
        for row, slot in enumerate(slots):
            rows_of.setdefault(slot.codec, []).append(row)
            if slot.codec.shares_noise and noise is not None:
                noise[row] = self._shared_noise(slot, noise[row])
        output = actor.act(observations, states, invalid, noise)
        if self.keeps_decisions or actor.state_size:
            columns = zip(observations, states, *output[1:], strict=True)
            for slot, decision in zip(slots, map(Decision._make, columns), strict=True):
                slot.decision = decision
        for codec, rows in rows_of.items():
            for row, reply in zip(rows, codec.frames_of(output.actions, rows), strict=True):
                slot = slots[row]
                assert slot.reply is not None
                slot.reply += reply
                slot.reply = None

    def _shared_noise(self, slot: EpisodeSlot, fresh: np.ndarray) -> np.ndarray:
        """Return the noise of the slot's fellow agents, which is renewed when one asks again."""
        if slot.codec not in self._shared or slot.agent in self._shared[slot.codec][1]:
            self._shared[slot.codec] = fresh.copy(), set()
        noise, agents = self._shared[slot.codec]
        agents.add(slot.agent)
        return noise

"""The meaning of one client's messages. This module touches no socket."""

import hashlib
import hmac
from collections import Counter
from collections.abc import Callable
from typing import Any

from surestep.envs.contract import LARGEST_REWARD
from surestep.errors import SurestepError, brief
from surestep.serving import protocol
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.protocol import DOUBLE, Kind, Refused, SpaceCodec, frame, unpack_body
from surestep.settings.run import MAX_ENVS
from surestep.spaces.tree import BadValue
from surestep.storage.run_folder import POLICY_NAME, SHARED_POLICY

MAX_DECLARATIONS, MAX_AGENTS, MAX_NAME_BYTES = 64, 4096, 64
LEAST_AT_ONCE = 16  # steps, from which reading them together pays
# Returns the batcher for a policy's name and a client's spaces. It may raise SurestepError.
BatcherFor = Callable[[str, SpaceCodec], InferenceBatcher]
_OK = frame(Kind.OK)


class ClientSession:
    """The state of the protocol for one client: its declarations, episodes and unsent replies.

    Attributes:
        simulator: Which launched simulator the client is, if its hello gave a "copy" number.
        counts: The "steps" and "episodes" that the client has completed.
        replies: One reply for each message, in order. A batcher fills those that are empty.
    """

    def __init__(self, token: str | None, batcher_for: BatcherFor) -> None:
        self._token, self._batcher_for = token, batcher_for
        self.reader = protocol.FrameReader()
        self.has_said_hello = False
        self.simulator: int | None = None
        self.counts = Counter(steps=0, episodes=0)
        self.replies: list[bytes | bytearray] = []
        self._declarations: list[tuple[InferenceBatcher, SpaceCodec]] = []
        # The episodes under way, by the numbers of their declaration and their agent.
        self._slots: dict[tuple[int, int], EpisodeSlot] = {}
        self._handlers: dict[int, Callable[[bytearray], bytes | bytearray]] = {
            Kind.DECLARE: self._on_declare,
            Kind.STEP: self._on_step,
            Kind.REPORT: self._on_report,
            Kind.LEAVE: self._on_leave,
        }

    def receive(self, received: bytes) -> None:
        """Handle each message that the received bytes complete. A bad one raises Refused."""
        for kind, body in self.reader.frames(received):
            if not self.has_said_hello:
                self.replies.append(self._on_hello(kind, body))
            elif kind in self._handlers:
                self.replies.append(self._handlers[kind](body))
                if kind == Kind.STEP and len(self.reader.buffer) > LEAST_AT_ONCE * len(body):
                    self._on_further_steps(body)
            else:
                raise Refused(f"sent a message of kind {kind}, where 2 to 5 may follow the hello")

    @property
    def episodes_under_way(self) -> int:
        return len(self._slots)

    def end(self) -> None:
        """Abandon the episodes that are under way, because the client has gone."""
        while self._slots:
            (number, _), slot = self._slots.popitem()
            self._declarations[number][0].abandon(slot)

    def _on_hello(self, kind: int, body: bytearray) -> bytes:
        """Check the first message for the protocol's version and the token."""
        if kind != Kind.HELLO:
            raise Refused("did not begin with a hello")
        hello = protocol.json_object(body, "hello")
        version, token, copy = hello.get("protocol"), hello.get("token"), hello.get("copy")
        if type(version) is not int or version != protocol.VERSION:
            raise Refused(f"speaks protocol {brief(version, 20)}, not {protocol.VERSION}")
        if self._token and not (isinstance(token, str) and _tokens_match(token, self._token)):
            raise Refused("gave a wrong token" if token else "gave no token. Set SURESTEP_TOKEN")
        if not (copy is None or (type(copy) is int and 0 <= copy < MAX_ENVS)):
            raise Refused(f"gave the copy number {brief(copy, 20)}")
        self.has_said_hello, self.simulator = True, copy
        self.reader.limit = protocol.MAX_FRAME_BYTES
        return _OK

    def _on_declare(self, body: bytearray) -> bytes:
        """Register a policy's name with its spaces, and reply with their number and sizes."""
        if len(self._declarations) == MAX_DECLARATIONS:
            raise Refused(f"made more than {MAX_DECLARATIONS} declarations")
        given = protocol.json_object(body, "declaration")
        protocol.refuse_unknown_keys(given, ("policy", "observation", "action"), "declaration")
        name = _policy_name(given.get("policy"))
        codec = SpaceCodec(given.get("observation"), given.get("action"))
        policy = f"the policy {name}" if name else "the shared policy"
        try:
            batcher = self._batcher_for(name, codec)
        except SurestepError as error:
            raise Refused(f"cannot have {policy}: {str(error).rstrip('.')}") from None
        if mismatch := batcher.agent.spaces.mismatch(codec.spaces):
            raise Refused(f"declared other spaces than {policy} has: its {mismatch[:1000]}")
        self._declarations.append((batcher, codec))
        largest = protocol.STEP.size + DOUBLE.itemsize * codec.sizes[0] + codec.sizes[2]
        self.reader.limit = max(self.reader.limit, largest)
        return frame(Kind.OK, protocol.DECLARED.pack(len(self._declarations) - 1, *codec.sizes))

    def _on_step(self, body: bytearray) -> bytes | bytearray:
        """Record the outcome of an agent's last action, and queue the agent for its next one.

        An agent's first step begins an episode, and its reward is ignored. A step with flags ends
        the episode. For any other step, the reply stays empty until the batcher puts an action in
        it.
        """
        number, agent, flags, reward = unpack_body(protocol.STEP, body, "step")
        codec, slot = self._declaration(number)[1], self._slots.get((number, agent))
        observation_size, _, mask_size = codec.sizes
        end = protocol.STEP.size + DOUBLE.itemsize * observation_size
        if len(body) not in (end, end + mask_size):
            raise Refused(
                f"sent a step of {len(body):,} bytes, where an observation of {observation_size:,} "
                f"doubles makes {end:,}, and a mask {mask_size:,} more"
            )
        if flags > protocol.TERMINATED | protocol.TRUNCATED:
            raise Refused(f"sent a step with the flags {flags}, where 0 to 3 have a meaning")
        try:
            observation = codec.observation_of(body, protocol.STEP.size)
            invalid = codec.invalid_actions(body[end:]) if len(body) > end and not flags else None
            if slot and not abs(reward) < LARGEST_REWARD:
                raise BadValue(f"a reward of {reward}")
        except BadValue as error:
            when = f"for agent {agent} after {self.counts['steps']:,} steps"
            raise Refused(f"sent {error}, {when}") from None
        return self._advance(number, agent, flags, reward, observation, invalid)

    def _on_further_steps(self, body: bytearray) -> None:
        """Read at once the steps like this one that follow it, unless any needs a closer look."""
        number = protocol.AGENT.unpack_from(body)[0]
        codec = self._declarations[number][1]
        frames = self.reader.like_steps(body, codec.step_frame)
        observations = codec.observations_of(frames)
        is_plain = (frames["flags"] <= 3) & (abs(frames["reward"]) < LARGEST_REWARD)
        is_unmasked = protocol.HEADER.size + len(body) == frames.itemsize
        if observations is None or not (is_unmasked and is_plain.all()):
            return
        self.reader.drop(frames)
        columns = (frames[name].tolist() for name in ("agent", "flags", "reward"))
        for agent, flags, reward, observation in zip(*columns, observations, strict=True):
            self.replies.append(self._advance(number, agent, flags, reward, observation, None))

    def _advance(
        self, number: int, agent: int, flags: int, reward: float, observation: Any, invalid: Any
    ) -> bytes | bytearray:
        """Take in a step that has been checked, and return its reply."""
        (batcher, codec), slot = self._declarations[number], self._slots.get((number, agent))
        if codec.stack > 1:
            observation = codec.stacked(observation, slot.observation if slot else None)
        if slot:
            if slot.reply is not None:
                raise Refused(f"sent a step for agent {agent} before it had read the last action")
            if codec.is_learned_from:
                ends = bool(flags & protocol.TERMINATED), bool(flags & protocol.TRUNCATED)
                batcher.record(slot, reward, observation, *ends)
            self.counts["steps"] += 1
        if flags:
            self.counts["episodes"] += self._slots.pop((number, agent), None) is not None
            return _OK
        if slot is None:
            if len(self._slots) == MAX_AGENTS:
                raise Refused(f"has more than {MAX_AGENTS:,} episodes under way")
            slot = self._slots[number, agent] = EpisodeSlot(codec, observation, agent=agent)
            if codec.is_learned_from:
                batcher.begin(slot)
        slot.observation, slot.invalid, slot.reply = observation, invalid, bytearray()
        batcher.waiting.append(slot)
        return slot.reply

    def _on_report(self, body: bytearray) -> bytes:
        """Store a named value for an agent's episode."""
        number, agent, value = unpack_body(protocol.REPORT, body, "report")
        batcher, slot = self._declaration(number)[0], self._slots.get((number, agent))
        text = body[protocol.REPORT.size :]
        name = text.decode(errors="surrogateescape")
        if not (0 < len(text) <= MAX_NAME_BYTES and name.isprintable()):
            raise Refused(f"reported a name that is not 1 to {MAX_NAME_BYTES} bytes of plain UTF-8")
        if not abs(value) < LARGEST_REWARD:
            raise Refused(f"reported {value} as {brief(name)}")
        if slot is None:
            raise Refused(
                f"reported {brief(name)} for agent {agent}, which has no episode under way. "
                "Report before the last step"
            )
        batcher.report(slot, name, value)
        return _OK

    def _on_leave(self, body: bytearray) -> bytes:
        """Abandon an agent's episode, if it has one under way."""
        number, agent = unpack_body(protocol.AGENT, body, "leave")
        batcher, slot = self._declaration(number)[0], self._slots.get((number, agent))
        if slot and slot.reply is not None:
            raise Refused(f"let agent {agent} leave before it had read the last action")
        if slot:
            batcher.abandon(self._slots.pop((number, agent)))
        return _OK

    def _declaration(self, number: int) -> tuple[InferenceBatcher, SpaceCodec]:
        """Return the batcher and the codec of the declaration with this number."""
        if number >= len(self._declarations):
            raise Refused(f"used declaration {number}, but has made {len(self._declarations)}")
        return self._declarations[number]


def _policy_name(name: Any) -> str:
    """Validate the policy name in a declaration. No name means the shared policy."""
    if name is None or name == SHARED_POLICY:
        return SHARED_POLICY
    if not (isinstance(name, str) and POLICY_NAME.fullmatch(name)):
        raise Refused(
            f"named the policy {brief(name)}. A name is up to 64 letters, digits, _, . and -, "
            "and starts with no . or -"
        )
    return name


def _tokens_match(*tokens: str) -> bool:
    """Compare two tokens in a time that tells nothing of either, not even its length."""
    digests = (hashlib.sha256(text.encode(errors="backslashreplace")).digest() for text in tokens)
    return hmac.compare_digest(*digests)

"""What one client's messages mean. No socket is touched here."""

import hashlib
import hmac
from collections import Counter
from collections.abc import Callable
from typing import Any

from surestep.envs.contract import LARGEST_REWARD
from surestep.errors import SurestepError, brief
from surestep.serving import protocol
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.protocol import FrameReader, Kind, Refused, frame, unpacked
from surestep.serving.wire import DOUBLE, Wire
from surestep.settings.run import MAX_ENVS
from surestep.spaces import Spaces
from surestep.spaces.tree import BadValue
from surestep.storage.run_folder import POLICY_NAME, SHARED

MAX_DECLARATIONS, MAX_AGENTS, MAX_NAME_BYTES = 64, 4096, 64
# A policy's name and a client's spaces, to that policy's desk. It may raise SurestepError.
BatcherFor = Callable[[str, Spaces], InferenceBatcher]
_OK = frame(Kind.OK)


class ClientSession:
    def __init__(self, token: str | None, batcher_for: BatcherFor) -> None:
        self._token, self._batcher_for = token, batcher_for
        self.reader = FrameReader()
        self.has_said_hello = False
        self.copy: int | None = None  # of the launched simulators
        self.done = Counter(steps=0, episodes=0)
        # One for each message, in order. A desk fills those that are empty.
        self.replies: list[bytes | bytearray] = []
        self._declared: list[tuple[InferenceBatcher, Wire]] = []
        self._slots: dict[tuple[int, int], EpisodeSlot] = {}
        self._handlers: dict[int, Callable[[bytearray], bytes | bytearray]] = {
            Kind.DECLARE: self._declare,
            Kind.STEP: self._step,
            Kind.REPORT: self._report,
            Kind.LEAVE: self._leave,
        }

    def hear(self, received: bytes) -> None:
        """Raises Refused."""
        for kind, body in self.reader.frames(received):
            if not self.has_said_hello:
                self.replies.append(self._hello(kind, body))
            elif kind in self._handlers:
                self.replies.append(self._handlers[kind](body))
            else:
                raise Refused(f"sent a message of kind {kind}, where 2 to 5 may follow the hello")

    @property
    def episodes_under_way(self) -> int:
        return len(self._slots)

    def end(self) -> None:
        while self._slots:
            (number, _), slot = self._slots.popitem()
            self._declared[number][0].abandon(slot)

    def _hello(self, kind: int, body: bytearray) -> bytes:
        if kind != Kind.HELLO:
            raise Refused("did not begin with a hello")
        hello = protocol.json_object(body, "hello")
        version, token, copy = map(hello.get, ("protocol", "token", "copy"))
        if type(version) is not int or version != protocol.VERSION:
            raise Refused(f"speaks protocol {brief(version, 20)}, not {protocol.VERSION}")
        if self._token and not (isinstance(token, str) and _are_equal(token, self._token)):
            raise Refused("gave a wrong token" if token else "gave no token. Set SURESTEP_TOKEN")
        if not (copy is None or (type(copy) is int and 0 <= copy < MAX_ENVS)):
            raise Refused(f"gave the copy number {brief(copy, 20)}")
        self.has_said_hello, self.copy, self.reader.limit = True, copy, protocol.MAX_FRAME_BYTES
        return _OK

    def _declare(self, body: bytearray) -> bytes:
        if len(self._declared) == MAX_DECLARATIONS:
            raise Refused(f"made more than {MAX_DECLARATIONS} declarations")
        given = protocol.json_object(body, "declaration")
        protocol.refuse_unknown_keys(given, ("policy", "observation", "action"), "declaration")
        name = _policy_name(given.get("policy"))
        wire = Wire(given.get("observation"), given.get("action"))
        policy = f"the policy {name}" if name else "the shared policy"
        try:
            batcher = self._batcher_for(name, wire.spaces)
        except SurestepError as error:
            raise Refused(f"cannot have {policy}: {str(error).rstrip('.')}") from None
        if mismatch := batcher.agent.spaces.mismatch(wire.spaces):
            raise Refused(f"declared other spaces than {policy} has: its {mismatch[:1000]}")
        self._declared.append((batcher, wire))
        largest = protocol.STEP.size + DOUBLE.itemsize * wire.sizes[0] + wire.sizes[2]
        self.reader.limit = max(self.reader.limit, largest)
        return frame(Kind.OK, protocol.DECLARED.pack(len(self._declared) - 1, *wire.sizes))

    def _step(self, body: bytearray) -> bytes | bytearray:
        number, agent, flags, reward = unpacked(protocol.STEP, body, "step")
        (batcher, wire), slot = self._declaration(number), self._slots.get((number, agent))
        end = protocol.STEP.size + DOUBLE.itemsize * wire.sizes[0]
        if len(body) != end and len(body) != end + wire.sizes[2]:
            raise Refused(
                f"sent a step of {len(body):,} bytes, where an observation of {wire.sizes[0]:,} "
                f"doubles makes {end:,}, and a mask {wire.sizes[2]:,} more"
            )
        if flags > protocol.TERMINATED | protocol.TRUNCATED:
            raise Refused(f"sent a step with the flags {flags}, where 0 to 3 have a meaning")
        try:
            row = wire.row_of(body, protocol.STEP.size)
            invalid = wire.invalid_actions(body[end:]) if len(body) > end and not flags else None
            if slot and not abs(reward) < LARGEST_REWARD:
                raise BadValue(f"a reward of {reward}")
        except BadValue as error:
            when = f"for agent {agent} after {self.done['steps']:,} steps"
            raise Refused(f"sent {error}, {when}") from None
        if slot:
            if slot.reply is not None:
                raise Refused(f"sent a step for agent {agent} before it had read the last action")
            ends = bool(flags & protocol.TERMINATED), bool(flags & protocol.TRUNCATED)
            batcher.record(slot, reward, row, *ends)
            self.done["steps"] += 1
            self.done["episodes"] += bool(flags)
        if flags:
            self._slots.pop((number, agent), None)
            return _OK
        if slot is None:
            if len(self._slots) == MAX_AGENTS:
                raise Refused(f"has more than {MAX_AGENTS:,} episodes under way")
            slot = self._slots[number, agent] = EpisodeSlot(wire, row)
            batcher.begin(slot)
        slot.observation, slot.invalid, slot.reply = row, invalid, bytearray()
        batcher.waiting.append(slot)
        return slot.reply

    def _report(self, body: bytearray) -> bytes:
        number, agent, value = unpacked(protocol.REPORT, body, "report")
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

    def _leave(self, body: bytearray) -> bytes:
        number, agent = unpacked(protocol.AGENT, body, "leave")
        batcher, slot = self._declaration(number)[0], self._slots.get((number, agent))
        if slot and slot.reply is not None:
            raise Refused(f"let agent {agent} leave before it had read the last action")
        if slot:
            batcher.abandon(self._slots.pop((number, agent)))
        return _OK

    def _declaration(self, number: int) -> tuple[InferenceBatcher, Wire]:
        if number >= len(self._declared):
            raise Refused(f"used declaration {number}, but has made {len(self._declared)}")
        return self._declared[number]


def _policy_name(name: Any) -> str:
    if name is None or name == SHARED:
        return SHARED
    if not (isinstance(name, str) and POLICY_NAME.fullmatch(name)):
        raise Refused(
            f"named the policy {brief(name)}. A name is up to 64 letters, digits, _, . and -, "
            "and starts with no . or -"
        )
    return name


def _are_equal(*tokens: str) -> bool:
    """In a time that tells nothing of either, not even its length."""
    digests = (hashlib.sha256(each.encode(errors="backslashreplace")).digest() for each in tokens)
    return hmac.compare_digest(*digests)

"""The frames of protocol 1, which docs/protocol.md describes. All numbers are little-endian."""

import json
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from surestep.errors import brief, nearest

VERSION = 1
MAX_HELLO_BYTES, MAX_FRAME_BYTES = 4096, 2**20
TERMINATED, TRUNCATED = 1, 2

HEADER = struct.Struct("<IB")  # the bytes of the body, and the kind
AGENT = struct.Struct("<II")  # a declaration's number, and the agent's
STEP = struct.Struct("<IIBd")  # then flags and reward
REPORT = struct.Struct("<IId")
DECLARED = struct.Struct("<IIII")  # its number, and the sizes of observation, action and mask


class Kind(IntEnum):
    HELLO = 1
    DECLARE = 2
    STEP = 3
    REPORT = 4
    LEAVE = 5
    OK = 64
    DONE = 65
    ERROR = 66


class Refused(Exception):
    """Why a client is dropped. Its text completes "The client ..."."""


def frame(kind: Kind, body: bytes = b"") -> bytes:
    return HEADER.pack(len(body), kind) + body


class FrameReader:
    """It holds at most one frame, of at most `limit` bytes, beside the bytes that it was fed."""

    def __init__(self) -> None:
        self.limit = MAX_HELLO_BYTES
        self.held = bytearray()

    def frames(self, received: bytes) -> Iterator[tuple[int, bytearray]]:
        held = self.held
        held += received
        while len(held) >= HEADER.size:
            size, kind = HEADER.unpack_from(held)
            if size > self.limit:
                raise Refused(
                    f"announced a frame of {size:,} bytes, where the limit is {self.limit:,}"
                )
            if len(held) < (end := HEADER.size + size):
                return
            body = held[HEADER.size : end]
            del held[:end]
            yield kind, body


def unpacked(layout: struct.Struct, body: bytearray, what: str) -> tuple[Any, ...]:
    if len(body) < layout.size:
        raise Refused(f"sent a {what} of {len(body)} bytes, where it takes at least {layout.size}")
    return layout.unpack_from(body)


def json_object(body: bytearray, what: str) -> dict[str, Any]:
    """The message never quotes the body, which may hold a token."""
    try:
        value = json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise Refused(f"sent a {what} that is not JSON ({error})") from None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Refused(f"sent a {what} that is not a JSON object in UTF-8")
    return value


def refuse_unknown_keys(value: dict[str, Any], known: tuple[str, ...], what: str) -> None:
    for key in sorted(value.keys() - known):
        hint = nearest(key, known).rstrip("?") or f" It takes {', '.join(known)}"
        raise Refused(f"sent a {what} with the unknown key {brief(key)}.{hint}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise Refused("sent a JSON object that gives a key twice")
    return value

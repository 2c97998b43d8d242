"""The wire, and what a client cannot do to the server or to the other clients."""

import math
import os
import socket
import stat
import struct
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import surestep as ss
from surestep.data.batch import Ending
from surestep.serving.protocol import Refused, SpaceCodec
from surestep.serving.service import Service
from surestep.serving.session import ClientSession
from surestep.serving.training import Budget, LearningBatcher
from surestep.settings.run import Operation
from surestep.settings.serving import Serving
from tests.serving import (
    DONE,
    ERROR,
    OK,
    Raw,
    declare,
    frame,
    hello,
    private_address,
    report,
    step,
)

TOKEN = "open-sesame-123"
READY = hello(), declare()
ACTIONS = [(OK, struct.pack("<d", each)) for each in (0, 1)]


def new_batcher(_, codec, **settings):
    spaces = codec.spaces
    agent = ss.Agent(ss.TRPO(hidden=(4,), **settings), *(x.space for x in vars(spaces).values()))
    return LearningBatcher(agent, np.random.default_rng(0), Budget(10**9))


def new_service(token=None, step_timeout=None, batcher_for=new_batcher, **serving):
    serving = Serving(**{"listen": private_address(), **serving})
    return Service(serving, Operation(step_timeout=step_timeout), token, batcher_for)


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr("surestep.serving.server.WAIT_SECONDS", 0.002)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(new_service(**options))


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0", "0"])
def test_a_session_as_the_docs_give_it(listen, opened):
    service = opened(**({"listen": listen} if listen else {}))
    client = Raw(service)
    assert client.ask(hello()) == (OK, b"")
    assert client.ask(declare()) == (OK, struct.pack("<4I", 0, 4, 1, 2))
    assert client.ask(step([1, 2, 3, 4], reward=math.nan)) in ACTIONS
    assert client.ask(step([5, 6, 7, 8], reward=0.5, mask=b"\0\1")) == ACTIONS[1]
    assert client.ask(report("größe".encode(), 7)) == (OK, b"")
    assert client.ask(step([9, 9, 9, 9], reward=0.25, flags=3)) == (OK, b"")
    rollout = service.batchers[""].drain()
    assert rollout.batch.observations.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert rollout.batch.rewards.tolist() == [0.5, 0.25]
    assert rollout.batch.last_observations.tolist() == [[9] * 4]
    assert rollout.batch.endings.tolist() == [Ending.TERMINATED]
    assert rollout.infos == {"größe": [7]}
    service.__exit__(None, None, None)
    assert [client.reply(), client.reply()] == [(DONE, b""), None]


def test_replies_keep_the_order_of_messages_that_come_together_or_byte_by_byte(opened):
    service = opened()
    frames = [*READY, step(mask=b"\0\1"), step(agent=7, flags=1), step(agent=9, mask=b"\1\0")]
    for size in (1, 1000):
        client, content = Raw(service), b"".join(frames)
        for start in range(0, len(content), size):
            client.send(content[start : start + size])
            service.poll()
        assert [client.reply() for _ in frames][2:] == [ACTIONS[1], (OK, b""), ACTIONS[0]]


@pytest.mark.parametrize("how", ["leaves", "hangs up", "is dropped"])
def test_an_episode_that_is_cut_counts_as_truncated_and_has_no_return(how, opened):
    service = opened()
    client = Raw(service)
    client.ask(*READY, step([1] * 4), step([2] * 4, 1), step([3] * 4, 1))
    if how == "hangs up":
        client.socket.close()
        service.poll()
    else:
        client.ask(frame(5, bytes(8)) if how == "leaves" else step([math.nan] * 4, 1))
    batch = service.batchers[""].drain().batch
    assert (batch.endings.tolist(), batch.lengths.tolist()) == ([Ending.TRUNCATED], [2])
    assert (batch.last_observations.tolist(), len(batch.episode_returns)) == ([[3] * 4], 0)


def test_each_agent_has_a_memory_of_its_own(opened):
    service = opened(batcher_for=lambda *given: new_batcher(*given, see_previous=True))
    client = Raw(service)
    client.ask(*READY)
    for tick in range(3):
        client.send(b"".join(step([10 * agent + tick + 1] * 4, agent=agent) for agent in (0, 1)))
        assert {client.reply(), client.reply()} <= set(ACTIONS)
    batch = service.batchers[""].drain().batch
    assert batch.observations[:, 0].tolist() == [1, 2, 11, 12]
    assert batch.states[:, 1].tolist() == [0, 1, 0, 11]  # the previous observation


def test_nested_spaces_are_flat_in_the_order_of_their_declaration(opened):
    service = opened()
    picture = {"box": [8, 8, 3], "dtype": "uint8"}
    seen = {"dict": {"z": {"box": [2, 1]}, "p": picture, "a": {"discrete": 3, "start": -1}}}
    fixed = {"box": 2, "low": [5, -7], "high": [5, -7]}
    parts = {"z": {"discrete": 2}, "b": fixed, "a": {"tuple": [{"multi_discrete": [2, 3]}]}}
    client = Raw(service)
    assert client.ask(hello(), declare(seen, {"dict": parts}))[1] == struct.pack(
        "<4I", 0, 195, 5, 7
    )
    numbers = [0.5, 1.5, *range(192), 1]
    action = client.ask(step(numbers, mask=bytes([0, 1, 1, 0, 0, 0, 1])))[1]
    assert struct.unpack("<5d", action) == (1, 5, -7, 0, 2)
    client.ask(step(numbers, flags=1))
    (row,) = service.batchers[""].drain().batch.observations
    assert row[:5].tolist() == [0, 0, 1, 0.5, 1.5]
    assert row[5:].view(np.uint8).tolist() == list(range(192))


@pytest.mark.parametrize(
    ("description", "space"),
    [
        ({"box": 1, "low": -2, "high": 2}, gym.make("Pendulum-v1").action_space),
        ({"box": [], "low": 0}, gym.spaces.Box(0, np.inf, ())),
        ({"box": 2, "high": [None, 1]}, gym.spaces.Box(-np.inf, np.float32([np.inf, 1]))),
        ({"box": 2, "dtype": "uint8"}, gym.spaces.Box(0, 255, (2,), np.uint8)),
        ({"multi_binary": 3}, gym.spaces.MultiBinary(3)),
    ],
)
def test_a_description_is_gymnasiums_space(description, space):
    assert SpaceCodec(description, description).spaces.actions.space == space


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"GET / HTTP/1.1\r\n"], "where the limit is 4,096"),
        ([declare()], "did not begin with a hello"),
        ([frame(1, {"protocol": 2})], "speaks protocol 2, not 1"),
        ([frame(1, b"\x80\x04pickle")], "not a JSON object"),
        ([hello(copy=-1)], "copy number -1"),
        ([hello(), hello()], "kind 1"),
        ([hello(), struct.pack("<IB", 2**20 + 1, 2)], "limit is 1,048,576"),
        ([hello(), frame(2, b"[" * 500_000)], "not a JSON object"),
        ([hello(), frame(2, b'{"action": 1, "action": 2}')], "a key twice"),
        ([hello(), declare(polcy="a")], "Did you mean policy"),
        ([hello(), declare(policy="../up")], "named the policy '../up'"),
        ([hello(), declare({"box": 3})], "other spaces than the shared policy"),
        ([hello(), declare(action={"discrete": 3})], "Discrete(3), not Discrete(2)"),
        ([hello(), declare({"box": [10**6, 10**6]})], "more than 1,000,000 numbers"),
        ([hello(), declare({"multi_discrete": [10**6] * 2})], "flattens to 2,000,000"),
        ([hello(), declare({"box": 4, "low": 1, "high": 0})], "low <= high"),
        ([hello(), declare({"box": 4, "low": [1, 2]})], "flat list of 4"),
        ([hello(), declare({"box": True})], "whose box is True"),
        ([hello(), declare(policy="a"), declare(policy="A")], "only in case"),
        ([hello(), *[declare()] * 65], "more than 64 declarations"),
        ([hello(), step()], "used declaration 0, but has made 0"),
        ([*READY, step([1, 2, 3])], "observation of 4 doubles"),
        ([*READY, step([0, 0, math.inf, 0])], "inf at index 2"),
        ([*READY, step([0, 1e39, 0, 0])], "inf at index 1"),
        ([*READY, step(), step(reward=math.nan)], "a reward of nan"),
        ([*READY, step(flags=4)], "flags 4"),
        ([*READY, step(mask=b"\0\0")], "allows no action"),
        ([*READY, report(b"late", 1)], "Report before the last step"),
        ([*READY, step(), report(b"\x1b[2J", 1)], "plain UTF-8"),
        ([*READY, step(), report(b"x", math.inf)], "reported inf"),
        ([*READY, step(), *(report(b"%d" % n, 1) for n in range(65))], "more than 64 names"),
    ],
)
def test_a_bad_client_is_told_why_and_dropped_and_the_others_go_on(frames, cause, opened, caplog):
    service = opened()
    good, bad = Raw(service), Raw(service)
    good.ask(*READY, step())
    kind, text = bad.ask(*frames)
    assert (kind, bad.reply()) == (ERROR, None)
    assert cause in text.decode()
    assert cause in caplog.text
    assert good.ask(step()) in ACTIONS


def test_a_client_may_not_run_ahead_of_its_actions_or_open_endless_episodes(opened):
    service = opened()
    for flood, cause in [
        (step() * 2, b"before it had read"),
        (b"".join(step(agent=each) for each in range(4097)), b"more than 4,096 episodes"),
    ]:
        client = Raw(service)
        client.ask(*READY)
        client.send(flood)
        *_, (kind, text) = iter(client.reply, None)
        assert (kind, cause in text) == (ERROR, True)
    assert not service.batchers[""].waiting


def test_a_client_that_does_not_read_is_dropped(opened, caplog, monkeypatch):
    monkeypatch.setattr("surestep.serving.server.MAX_UNREAD_BYTES", 10_000)
    service = opened()
    good, deaf = Raw(service), Raw(service)
    deaf.ask(hello(), declare(action={"box": 10_000}, policy="wide"))
    for agent in range(20):
        deaf.send(step(agent=agent))
        service.poll()
    assert "left more than 10,000 bytes of replies unread" in caplog.text
    assert good.ask(*READY, step()) in ACTIONS


def test_only_the_hello_has_a_time_limit_and_the_servers_own_pauses_do_not_count(opened):
    service = opened(hello_timeout=0.2)
    mute, dribbling, slow, prompt = (Raw(service) for _ in range(4))
    dribbling.send(hello()[:7])
    slow.ask(*READY, step())
    prompt.send(hello())
    time.sleep(0.3)
    for late in (mute, dribbling):
        assert late.reply() == (ERROR, b"This client did not say hello within 0.2 s.")
    assert prompt.reply() == (OK, b"")
    assert slow.ask(step()) in ACTIONS


def test_a_step_timeout_drops_a_silent_client(opened):
    client = Raw(opened(step_timeout=0.5))
    assert client.ask(*READY, step()) in ACTIONS
    assert client.reply() == (ERROR, b"This client was silent past the step timeout of 0.5 s.")


def test_a_step_that_came_in_pieces_during_a_long_update_is_not_late(opened):
    client, large = Raw(opened(step_timeout=0.5)), step([0] * 20_000)
    client.ask(hello(), declare({"box": 20_000}), large)
    client.send(large[:-1])
    time.sleep(0.6)
    assert client.ask(large[-1:]) in ACTIONS


def test_a_client_beyond_the_limit_is_refused_until_another_leaves(opened, caplog):
    service = opened(max_clients=1)
    first = Raw(service)
    first.ask(hello())
    for _ in range(50):
        assert Raw(service).reply() == (ERROR, b"This client is one more than the limit of 1.")
    assert len(caplog.records) <= 22
    first.socket.close()
    service.poll()
    assert Raw(service).ask(hello()) == (OK, b"")


@pytest.mark.parametrize("token", [None, "", TOKEN[:-1], TOKEN + "4", 5, [TOKEN], "\ud800"])
def test_only_the_token_admits(token, opened, caplog):
    service = opened(token=TOKEN)
    kind, text = Raw(service).ask(hello(token=token))
    assert (kind, b"token" in text) == (ERROR, True)
    assert Raw(service).ask(hello(token=TOKEN)) == (OK, b"")
    assert "sesame" not in caplog.text


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "192.0.2.1:7433"])
def test_an_address_that_others_can_reach_needs_a_token(listen, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(ss.InputError, match="needs a token"):
        ss.serve(listen=listen)


def test_a_socket_file_is_private_and_replaces_only_a_dead_one(opened):
    path = private_address().removeprefix("unix:")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(path)
    with new_service(listen=path):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
        with pytest.raises(ss.InputError, match="already in use"):
            new_service(listen=path)
    assert not os.path.exists(path)
    Path("notes").write_text("mine")
    with pytest.raises(ss.InputError, match="is no socket"):
        new_service(listen="unix:notes")
    assert Path("notes").read_text() == "mine"


KEYS = st.sampled_from(
    [
        "box",
        "discrete",
        "multi_discrete",
        "multi_binary",
        "dict",
        "tuple",
        "low",
        "high",
        "dtype",
        "start",
    ]
)
ATOMS = (
    st.none() | st.booleans() | st.floats() | st.sampled_from([-1, 0, 1, 3, 10**400, "uint8", "x"])
)
JSON = st.recursive(ATOMS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=2))
BOXES = st.fixed_dictionaries(
    {"box": st.just(4)}, optional={"low": JSON, "high": ATOMS, "dtype": ATOMS}
)
FRAMES = st.one_of(
    st.binary(max_size=40),
    st.builds(frame, st.integers(0, 6), st.binary(max_size=60)),
    st.builds(declare, JSON | BOXES, JSON | BOXES, policy=st.sampled_from([None, "a", "b", 1])),
    st.builds(step, st.lists(st.floats(), min_size=4, max_size=4), st.floats(), st.integers(0, 4)),
    st.builds(step, agent=st.integers(0, 3), mask=st.binary(max_size=3)),
    st.builds(report, st.binary(max_size=5), st.floats()),
    st.just(frame(5, bytes(8))),
)


@st.composite
def streams(draw):
    """A good beginning of any length, anything after it, some bytes changed, and cut off."""
    good = [*READY, step()][: draw(st.integers(0, 3))]
    content = bytearray(b"".join(good + draw(st.lists(FRAMES, min_size=1, max_size=4))) or b"x")
    for _ in range(draw(st.integers(0, 2))):
        content[draw(st.integers(0, len(content) - 1))] = draw(st.integers(0, 255))
    return bytes(content[: len(content) - draw(st.integers(0, min(len(content) - 1, 20)))])


def whole_frames(content):
    """How many there are, and whether any bytes are left."""
    count = 0
    while len(content) >= 5 and len(content) >= (end := 5 + int.from_bytes(content[:4], "little")):
        count, content = count + 1, content[end:]
    return count, bool(content)


def test_arbitrary_and_cut_off_bytes_get_an_error_and_never_stop_the_server(opened):
    service = opened()
    good = Raw(service)
    good.ask(*READY)

    @settings(max_examples=300)
    @given(streams())
    def check(content):
        client = Raw(service)
        client.send(content)
        client.socket.shutdown(socket.SHUT_WR)
        kinds = [kind for kind, _ in iter(client.reply, None)]
        client.socket.close()
        count, is_cut_off = whole_frames(content)
        is_refused = kinds[-1:] == [ERROR] and set(kinds[:-1]) <= {OK} and len(kinds) <= count + 1
        assert is_refused or (kinds == [OK] * count and not is_cut_off)
        assert good.ask(step()) in ACTIONS
        for name in service.batchers.keys() - {""}:
            del service.batchers[name]

    check()


@pytest.mark.parametrize(
    "space",
    [
        {"tuple": [{"box": 10**6}] * 1000},
        {"tuple": [{"tuple": []}] * 50_000},
        {"multi_discrete": [10**6] * 50_000},
        None,
    ],
)
def test_no_frame_takes_much_memory(space):
    content = hello() + (declare(space) if space else b"\xff" * 2**22)
    session = ClientSession(None, new_batcher)
    tracemalloc.start()
    try:
        with pytest.raises(Refused):  # noqa: PT012
            for start in range(0, len(content), 2**16):
                session.receive(content[start : start + 2**16])
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert len(session.reader.buffer) <= 2**16

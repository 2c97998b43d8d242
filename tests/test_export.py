"""Each format gives `predict`'s actions, to 1e-5 of their range, from raw observations."""

import ctypes
import pickle
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import surestep as ss
from surestep.spaces.tree import leaves_of, name_of, part_of
from tests.helpers import OFF_POLICY, ON_POLICY, SMALL, TINY, train

KEY = 'x*/ ??/ "\n'
SEEN = spaces.Dict(
    {
        KEY: spaces.Box(1000, 1010, (2, 2)),
        "b": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        "c": spaces.MultiDiscrete([2, 3], start=[5, 0]),
        "secret": spaces.Box(-1, 1, ()),
    }
)
ACTS = spaces.Dict(
    {
        "a": spaces.Box(0, 1000, (2,), np.float64),
        "b": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-5, 5, (), np.int64)]),
        "c": spaces.MultiDiscrete([2, 3]),
    }
)
PICTURES = spaces.Dict(
    {"eye": spaces.Box(0, 255, (9, 9, 3), np.uint8), "speed": spaces.Box(0, 9, (2,))}
)


class Noise(gym.Env):
    def __init__(self, seen, acts):
        self.observation_space, self.action_space = seen, acts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


def noise_agent(seen=SEEN, acts=ACTS, **settings):
    settings = {**SMALL, "steps": 512, "max_kl": 0.5, **settings}
    return train(lambda: Noise(seen, acts), **settings)


@cache
def hopper_agent(algo):
    return train("Hopper-v5", algo, steps=512, **(TINY if algo in OFF_POLICY else SMALL))


def played(agent, env, count):
    """Real observations, and what `predict` makes of them in one stream."""
    observation, pairs = env.reset(seed=1)[0], []
    while len(pairs) < count:
        pairs.append((observation, agent.predict(observation)))
        observation, _, *ends, _ = env.step(pairs[-1][1])
        observation = env.reset()[0] if any(ends) else observation
    return list(zip(*pairs, strict=True))


def flat(space, value, without=()):
    paths = [path for path in leaves_of(space, "any") if path not in without]
    return np.concatenate([np.ravel(part_of(value, path, "")) for path in paths], dtype=float)


def in_numpy(agent, observations, masks, **_):
    """In a Python that can import nothing but NumPy."""
    Path("given").write_bytes(pickle.dumps((observations, masks)))
    code = (
        "import sys, pickle; sys.modules.update(torch=None, surestep=None, gymnasium=None)\n"
        "import policy; given = pickle.load(open('given', 'rb'))\n"
        "sys.stdout.buffer.write(pickle.dumps(list(map(policy.predict, *given))))"
    )
    actions = pickle.loads(subprocess.check_output([sys.executable, "-c", code]))
    with warnings.catch_warnings(action="ignore"):  # of scalars
        assert all(action in agent.action_space for action in actions)
    return [flat(agent.action_space, action) for action in actions]


def in_c(agent, observations, masks, without):
    flags = "-Wall", "-Wextra", "-Werror", "-pedantic", "-O2", "-shared", "-fPIC"
    subprocess.run(["gcc", "-std=c99", *flags, "-Wl,-z,defs", "policy.c", "-o", "p.so"], check=True)
    call, results = ctypes.CDLL(str(Path("p.so").resolve())).surestep_policy, []
    for observation, mask in zip(observations, masks, strict=True):
        numbers = flat(agent.observation_space, observation, without)
        results.append(flat(agent.action_space, agent.action_space.sample()))
        assert call(numbers.ctypes, mask if mask is None else bytes(mask), results[-1].ctypes) == 0
    assert call((numbers * np.nan).ctypes, None, results[-1].copy().ctypes) == 1
    return results


def in_onnx(agent, observations, masks, without):
    session = onnxruntime.InferenceSession("policy.onnx")
    kinds = {
        "tensor(float)": "f4",
        "tensor(int64)": "i8",
        "tensor(uint8)": "u1",
        "tensor(bool)": "?",
    }
    inputs = {each.name: each for each in session.get_inputs()}
    given = {
        name_of(("observation", *path)): [part_of(each, path, "") for each in observations]
        for path in leaves_of(agent.observation_space, "any")
        if path not in without
    } | ({} if masks[0] is None else {"action_mask": masks})
    given = {name: np.array(each, kinds[inputs[name].type]) for name, each in given.items()}
    names = [name_of(("action", *path)) for path in leaves_of(agent.action_space, "any")]
    if "state" not in inputs and inputs[next(iter(inputs))].shape[0] != 1:
        return np.hstack([x.reshape(len(masks), -1) for x in session.run(names, given)])
    state = {"state": np.zeros((1, inputs["state"].shape[1]), "f4")} if "state" in inputs else {}
    results = []
    for row in range(len(masks)):
        feed = {name: each[row : row + 1] for name, each in given.items()} | state
        outputs = session.run(names + ["next_state"] * len(state), feed)
        state = {"state": outputs.pop()} if state else {}
        results.append(np.concatenate([each.ravel() for each in outputs]))
    return results


FORMATS = {"numpy": ("py", in_numpy), "c": ("c", in_c), "onnx": ("onnx", in_onnx)}
ALL = ["numpy", "c", pytest.param("onnx", marks=pytest.mark.slow)]


def assert_matches(agent, name, observations, actions, masks=None, without=()):
    suffix, run = FORMATS[name]
    ss.export(agent, f"policy.{suffix}", mask=masks is not None)
    got = run(agent, observations, masks or [None] * len(actions), without=without)
    wanted = np.array([flat(agent.action_space, action) for action in actions])
    ranges = [
        np.ravel(x.high - x.low) if isinstance(x, spaces.Box) else np.ones(x.shape).ravel()
        for x in leaves_of(agent.action_space, "any").values()
    ]
    assert (abs(got - wanted) <= 1e-5 * np.concatenate(ranges)).all()
    assert len(np.unique(wanted, axis=0)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("algo", [*ON_POLICY, *OFF_POLICY])
def test_every_algorithm_on_1000_real_observations(algo, name):
    agent = hopper_agent(algo)
    assert_matches(agent, name, *played(agent, gym.make("Hopper-v5"), 1000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("algo", ["vracer", "acer"])
def test_skip_connections(algo, name):
    settings = TINY | {"hidden": (8, 8), "skip_connections": True}
    agent = train("Pendulum-v1", algo, steps=512, **settings)
    assert_matches(agent, name, *played(agent, gym.make("Pendulum-v1"), 100))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "settings",
    [
        {"distribution": "beta", "activation": "relu"},
        {"distribution": "squashed", "std": "state_dependent", "hidden": (), "fast": False},
    ],
)
def test_nested_spaces_masks_and_keys_that_only_the_critic_sees(settings, name):
    agent = noise_agent(critic_only="secret", **settings)
    observations = played(agent, Noise(SEEN, ACTS), 100)[0]
    masks = [[row % 2, 1, 1 - row % 2, 1, 1, 0, 1, row % 2] for row in range(100)]
    actions = list(map(agent.predict, observations, masks))
    assert_matches(agent, name, observations, actions, masks, without=[("secret",)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "settings"),
    [
        (PICTURES, {"memory": "lstm", "see_previous": True, "distribution": "beta"}),
        (PICTURES["eye"], {"normalize_pixels": True}),
        (SEEN, {"memory": "gru"}),
    ],
)
def test_onnx_holds_images_and_memory(seen, settings):
    agent = noise_agent(seen, **settings)
    assert_matches(agent, "onnx", *played(agent, Noise(seen, ACTS), 200))
    assert str(Path(ss.__file__).parent).encode() not in Path("policy.onnx").read_bytes()


class Whole(nn.Module):
    def __init__(self, fixes_batch):
        super().__init__()
        self.layer, self.fixes_batch = nn.Linear(3, 1), fixes_batch

    def forward(self, x):
        mean = self.layer(x.reshape(len(x), 3) if self.fixes_batch else x)
        return torch.distributions.Normal(mean, torch.ones_like(mean))


@pytest.mark.slow
@pytest.mark.parametrize("network", [nn.Linear(3, 4), Whole(False), Whole(True)])
def test_onnx_holds_a_users_network(network, caplog):
    agent = train("Pendulum-v1", network=network, steps=256, **SMALL)
    assert_matches(agent, "onnx", *played(agent, gym.make("Pendulum-v1"), 50))
    assert ("one observation at a time" in caplog.text) == getattr(network, "fixes_batch", False)


@pytest.mark.parametrize("suffix", ["py", "c"])
@pytest.mark.parametrize(
    ("seen", "settings", "what"),
    [
        (PICTURES, {}, "image observations"),
        (SEEN, {"memory": "gru"}, r"memory \(gru\)"),
        (SEEN, {"see_previous": True}, "see_previous"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(seen, settings, what, suffix):
    with pytest.raises(ss.InputError, match=f"cannot hold {what}"):
        ss.export(ss.Agent(ss.TRPO(**settings), seen, ACTS), f"policy.{suffix}")
    assert not list(Path().iterdir())


def test_the_command(cli):
    hopper_agent("trpo").save("a.zip")
    assert cli("export", "a.zip", "--format", "C", "--out", "p.h")[:2] == (0, "Wrote p.h\n")
    assert "observation[0..10]: Box of shape (11,)" in Path("p.h").read_text()
    for flags, cause in [
        (["--out", "p.txt"], "onnx, numpy or c"),
        (["--out", "a.zip", "--format", "c"], "a run's own file"),
        (["--out", "p.onnx", "--mask"], "no discrete actions to mask"),
    ]:
        status, _, error = cli("export", "a.zip", *flags)
        assert (status, cause in error) == (2, True)


def test_a_users_own_code_is_not_overwritten_but_an_earlier_export_is():
    agent = train("CartPole-v1", steps=16)
    for name in ("policy.py", "policy.c"):
        ss.export(agent, name)
        ss.export(agent, name)
        Path(name).write_text("mine")
        with pytest.raises(ss.InputError, match="export did not write"):
            ss.export(agent, name)
        assert Path(name).read_text() == "mine"

"""What a user gave takes effect, or a notice names it. A guess about the data is announced."""

import ast
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import surestep as ss
from surestep import spelling
from surestep.cli.parser import build_parsers
from tests.helpers import ROOT, TINY, train, train_with_rows, weights
from tests.worlds import Steady

SHORT = {"steps": 64, "envs": 2}


def torso(space):
    return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 8), torch.nn.Tanh())


@pytest.mark.parametrize(
    ("env", "always", "name", "value"),
    [
        ("CartPole-v1", {}, "initial_std", 0.3),
        ("CartPole-v1", {}, "distribution", "beta"),
        ("CartPole-v1", {}, "cnn", "large"),
        ("CartPole-v1", {}, "normalize_pixels", True),
        ("CartPole-v1", {}, "normalize_integers", False),
        ("CartPole-v1", {}, "memory_size", 8),
        ("CartPole-v1", {}, "entropy_until", 0.5),
        ("CartPole-v1", {}, "eval_episodes", 3),
        ("CartPole-v1", {}, "max_env_restarts", 3),
        ("CartPole-v1", {}, "checkpoint_steps", 3),
        ("CartPole-v1", {}, "ray_cpus", 2),
        ("CartPole-v1", {"critic": "linear"}, "learning_rate", 0.1),
        ("CartPole-v1", {"network": torso}, "hidden", (5,)),
        ("CartPole-v1", {"network": torso}, "critic_hidden", (5,)),
        ("CartPole-v1", {"network": torso}, "activation", "relu"),
        ("FrozenLake-v1", {}, "observation_clip", 0.1),
        ("Pendulum-v1", {"normalize_observations": False}, "observation_clip", 0.1),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=9), {}, "max_episode_steps", 20),
    ],
)
def test_a_setting_that_changes_nothing_is_named(env, always, name, value, said):
    without = train(env, **SHORT, **always)
    assert not said()
    assert weights(train(env, **SHORT, **always, **{name: value})) == weights(without)
    assert re.fullmatch(f"{name} has no effect .*", said())


def test_an_unused_setting_is_named_from_a_file_an_agent_and_a_sweep_but_not_a_preset(said):
    Path("a.toml").write_text("critic_l2 = 0.5\n")
    train("CartPole-v1", config="a.toml", out="run", **SHORT)
    assert said() == "critic_l2 has no effect unless critic is lbfgs."
    ss.Agent(ss.TRPO(critic_l2=0.5), Steady().observation_space, Steady.action_space)
    assert "critic_l2 has no effect" in said()
    ss.sweep("CartPole-v1", vary={"critic_l2": [0.1, 0.2]}, dry_run=True)
    assert said() == "critic_l2 has no effect unless critic is lbfgs."
    train("CartPole-v1", preset="tape", steps=64)  # which sets initial_std
    train(None, config="run/settings.toml")
    assert not said()


def test_spellings_that_may_mean_something_else_keep_their_meaning_and_get_a_notice(cli, said):
    assert ss.TRPO(hidden="3x256").hidden == (3, 256)
    assert "not 256,256,256" in said()
    assert ss.TRPO(hidden="64x64").hidden == (64, 64)
    assert not said()
    assert train("CartPole-v1", "ppo", batch_size=64, **SHORT).algorithm.batch_size == 64
    assert "minibatch" in said()
    Path("e.py").write_text(
        "import gymnasium as gym\ndef make(x):\n print(repr(x))\n return gym.make('CartPole-v1')"
    )
    for typed, got in (("None", "'None'"), ("(1, 2)", "'(1, 2)'"), ("<literal> None", "None")):
        _, _, errors = cli("train", "e.py:make", "--env-arg", f"x={typed}", "--dry-run")
        assert errors.splitlines()[0] == got
        assert (f"x=<literal> {typed}" in said()) == (got != "None")


def next_row(agent):
    env, row = gym.make("Pendulum-v1"), None
    observation = env.reset(seed=0)[0]
    while not row:
        observation, reward, *_ = env.step(agent.act(observation))
        row = agent.observe(reward, observation, False, False)
    return row


def test_new_settings_for_an_agent_take_effect_and_keep_what_it_learned(said):
    trained = train("Pendulum-v1", batch_size=32, **SHORT)
    trained.save("a.zip")
    loaded = ss.Agent.load("a.zip", algo=ss.TRPO(max_kl=1e-5, batch_size=40, hidden=(8,)))
    assert "keeps its hidden = (64, 64)" in said()
    assert weights(loaded) == weights(trained)
    trained.algorithm = trained.algorithm.replace(max_kl=1e-5, batch_size=40)
    for row in map(next_row, (loaded, trained)):
        assert (row["max_kl"], row["batch_size"]) == (1e-5, 40)
    trained.gamma = 0.5
    assert "agent.gamma has no effect" in said()


def test_a_replay_agent_keeps_its_buffer_under_new_settings():
    agent = train("Pendulum-v1", "vracer", steps=300, fast=False, **TINY)
    agent.algorithm = ss.VRACER(learning_rate=0)
    before, steps = agent.learner.policy.network.get_weights().clone(), agent.steps
    rows = []
    ss.resume(agent, steps=steps + 100, workers=1, quiet=True, callback=lambda x, _: rows.append(x))
    assert rows[-1]["gradient_steps"] == 200
    assert torch.equal(agent.learner.policy.network.get_weights(), before)


def test_a_run_under_way_keeps_its_settings_and_says_so(said):
    def change(_, agent):
        agent.algorithm = agent.algorithm.replace(max_kl=1)

    assert train("CartPole-v1", callback=change, **SHORT).algorithm.max_kl == 0.01
    assert "A run keeps its settings" in said()


class Shelf(gym.Env):
    """Only one action is legal in each step. `where` says where the mask is."""

    action_space = gym.spaces.Discrete(4)
    illegal = 0

    def __init__(self, key="action_mask", where="observation"):
        self.key, self.where = key, where
        spaces = {key: gym.spaces.MultiBinary(4)} if where == "observation" else {}
        self.observation_space = gym.spaces.Dict(stock=gym.spaces.Box(0, 1, (1,)), **spaces)

    def look(self, is_over=False):
        self.mask = np.eye(4, dtype=np.int8)[self.np_random.integers(4)] * (not is_over)
        own, stock = {self.key: self.mask}, {"stock": np.ones(1, np.float32)}
        return (stock | own, {}) if self.where == "observation" else (stock, own)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        reward, self.time = float(self.mask[action]), self.time + 1
        observation, info = self.look(self.time == 4)
        return observation, reward, self.time == 4, False, info


@pytest.mark.parametrize("make", [Shelf, lambda: gym.vector.SyncVectorEnv([Shelf] * 2)])
def test_a_mask_in_the_observation_is_obeyed_everywhere(make, said):
    agent, rows = train_with_rows(make, **SHORT)
    assert rows[0]["episode_return"] == ss.evaluate(agent, make).mean == 4
    for legal, mask in enumerate(np.eye(4, dtype=np.int8)):
        seen = {"stock": [1], "action_mask": mask}
        assert agent.predict(seen) == agent.act(seen, stream=legal) == legal
        assert agent.distribution([seen]).probs[0, legal] == 1
    assert not said()


def test_a_mask_to_add_to_logits_is_not_inverted():
    def additive():
        env = Shelf()
        space = gym.spaces.Dict(action_mask=gym.spaces.Box(-np.inf, 0, (4,)))
        return gym.wrappers.TransformObservation(
            env, lambda x: {"action_mask": (x["action_mask"] - 1) * 1e9}, space
        )

    assert train_with_rows(additive, **SHORT)[1][0]["episode_return"] == 4


def test_check_obeys_a_mask_in_the_observation():
    class Strict(Shelf):
        def step(self, action):
            assert self.mask[action]
            return super().step(action)

    assert not ss.check(Strict, steps=50, workers=1).findings


def test_a_method_that_lists_legal_actions_is_named_and_a_padding_mask_is_not(said):
    class Listing(Shelf):
        def get_legal_actions(self):
            return self.mask.nonzero()

    train(Listing, env_args={"key": "other"}, **SHORT)
    assert "get_legal_actions is not used" in said()
    space = gym.spaces.Dict(mask=gym.spaces.MultiBinary(3))
    padded = gym.wrappers.TransformObservation(Shelf(), lambda _: {"mask": [1, 1, 0]}, space)
    train(padded, steps=64)
    assert not said()


@pytest.mark.parametrize(
    ("key", "where"),
    [("legal_actions", "info"), ("invalid_action_mask", "info"), ("mask", "observation")],
)
def test_a_mask_under_another_name_is_named_by_train_and_check(key, where, said):
    train(Shelf, env_args={"key": key, "where": where}, **SHORT)
    assert f"{where}[{key!r}] is not used as an action mask" in said()
    checkup = ss.check(Shelf, env_args={"key": key, "where": where}, steps=20, workers=1)
    assert [each.name for each in checkup.findings] == ["unused mask"]


def test_an_agent_that_was_trained_with_masks_says_once_when_it_gets_none(said):
    train(Shelf, env_args={"where": "info"}, **SHORT).save("a.zip")
    agent = ss.Agent.load("a.zip")
    agent.predict({"stock": [1]}, mask=[0, 1, 0, 0])
    assert not said()
    agent.predict({"stock": [1]}), agent.predict({"stock": [1]})
    assert said().count("trained with action masks") == 1
    ss.evaluate(agent, lambda: Shelf("other", "info"))
    assert "gave none" in said()
    ss.export(agent, "a.c")
    assert "trained with action masks" in Path("a.c").read_text()


class Items(Steady):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 49, (3,), np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(0, 50, 3), {}

    def step(self, action):
        return self.np_random.integers(0, 50, 3), 1.0, True, False, {}


class Lookup(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.table = torch.nn.Embedding(50, 2)

    def forward(self, ids):
        Lookup.last = ids[0].tolist()
        return self.table(ids.long()).flatten(1)


def test_ids_reach_an_embedding_as_they_are_and_other_networks_get_a_notice(said):
    train(Items, network=Lookup, **SHORT).save("a.zip")
    assert "since it has an nn.Embedding" in said()
    ss.Agent.load("a.zip", Lookup).predict([10, 20, 30])
    assert Lookup.last == [10, 20, 30]
    assert train(Items, network=Lookup, init="a.zip", **SHORT).algorithm.normalize_integers is False
    said()
    train(Items, network=torso, **SHORT)
    assert "normalize_integers=False" in said()
    train(Items, network=torso, normalize_integers=True, **SHORT)
    train(Items, **SHORT)
    assert not said()


def test_ids_that_are_declared_as_floats_get_a_notice(said):
    class Clamping(Lookup):
        def forward(self, ids):
            return super().forward(ids.clamp(0, 49))

    floats = gym.wrappers.DtypeObservation(Items(), np.float32)
    train(floats, network=Clamping, steps=64)
    assert "is standardised, though your network has an nn.Embedding" in said()


def test_none_turns_an_agents_early_stopping_off():
    agent = train("CartPole-v1", "ppo", target_kl=0.01, **SHORT)
    agent.algorithm = agent.algorithm.replace(target_kl=None)
    assert agent.algorithm.target_kl is None


def test_a_simulators_own_words_are_not_respelled():
    def make():
        raise RuntimeError("solver --steps 5 failed\nusage: solver --seed 1")

    with pytest.raises(ss.EnvError, match="--steps 5 failed\nusage: solver --seed 1"):
        train(make)


def test_a_float_array_that_gets_a_cnn_is_announced_and_the_cure_works(said):
    def table():
        space = gym.spaces.Box(-1, 1, (8, 8, 10))
        return gym.wrappers.TransformObservation(Steady(), lambda _: np.zeros(space.shape), space)

    assert train(table, **SHORT).spaces.observations.has_images
    (cure,) = re.findall("wrappers='(.*)'", said())
    assert not train(table, wrappers=cure, **SHORT).spaces.observations.has_images
    assert not said()


def test_a_run_starts_by_saying_what_was_chosen(capsys):
    ss.train("Pendulum-v1", damping=0.2, workers=1, **SHORT)
    first, second = capsys.readouterr().err.splitlines()[:2]
    assert first == "trpo on Pendulum-v1, with envs 2."
    assert second.startswith("Policy: layers of 64,64. Chosen for this task: ")
    assert "max_kl 0.01" in second
    assert "damping" not in second


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("pass --envs 1.", "pass envs=1."),
        ("Raise --max-kl or --batch-size.", "Raise `max_kl` or `batch_size`."),
        ("--on-env-error restart goes on", "on_env_error='restart' goes on"),
        ("--no-normalize-integers, --resume", "normalize_integers=False, resume=True"),
        ("try --entropy-bonus 0.01.", "try entropy_bonus=0.01."),
        ("--env-arg num_envs=N", "env_args={'num_envs': N}"),
        ("got './sim --steps 5', --mesh 3, a/--out", "got './sim --steps 5', --mesh 3, a/--out"),
        (
            "run: surestep serve --policy RUN --launch X",
            "run: surestep serve --policy RUN --launch X",
        ),
    ],
)
def test_python_names_keywords_where_the_command_names_flags(flags, keywords):
    assert str(ss.InputError(flags)) == keywords
    with spelling.on_the_command_line():
        assert str(ss.InputError(flags)) == flags


def test_every_flag_in_a_message_exists_and_has_a_keyword():
    real = {flag for parser in build_parsers()[1].values() for flag in parser.flags()}
    assert {f"--{name}" for name in spelling.FLAGS} <= real
    for path in (ROOT / "src/surestep").rglob("*.py"):
        if {"cli", "clients", "spelling.py"} & set(path.parts):
            continue
        tree = ast.parse(path.read_text())
        declarations = [
            node
            for node in ast.walk(tree)
            if (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            or (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setting")
        ]
        skipped = {id(inner) for node in declarations for inner in ast.walk(node)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and id(node) not in skipped:
                left = re.sub("`.*?`|serve --.*", "", spelling.spelled(str(node.value)))
                assert not re.search(r"(?<![\w-])--[a-z]+", left), (path.name, node.value)

"""Starting from a controller, a recording, a log or a data set."""

import pickle
import runpy
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import surestep as ss
from surestep.data.trajectory import arrays_of
from surestep.demonstrations import cloning
from surestep.demonstrations.csv_logs import read_csv_log
from surestep.spaces import Spaces
from tests.helpers import ROOT, WORLDS, rows_in, stop_at, train, train_with_rows, weights
from tests.test_any_policy import Counting, towards_zero
from tests.test_env_pitfalls import Pair
from tests.test_given_settings import Shelf
from tests.worlds import Bandit, Drift, Steady

REPLAY = {"warmup_steps": 64, "hidden": (32,), "batch_size": 16}
ALGORITHMS = {
    "trpo": {},
    "ppo": {},
    "soft-trpo": REPLAY | {"critic_hidden": (16,), "critic_warmup": 16, "policy_batch_size": 32},
    "vracer": REPLAY,
}


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(cloning, "MOST_STEPS", 400)


def recording(policy, env, episodes):
    ss.evaluate(policy, env, episodes, record="shown.npz")
    return "shown.npz"


SIGN = {"on": lambda x: int(x[0] > 0), "level": lambda x: np.float32([5 + 3 * x[1]])}


@pytest.mark.parametrize(
    ("space", "teacher", "settings"),
    [
        (Box(0, 10, (1,)), SIGN["level"], {}),
        (Box(0, 10, (1,)), SIGN["level"], {"distribution": "beta"}),
        (Box(0, 10, (1,)), SIGN["level"], {"distribution": "squashed", "std": "state_dependent"}),
        (Box(0, 10, (1,)), SIGN["level"], {"fast": False}),
        (Box(-np.inf, np.inf, (1,)), SIGN["level"], {}),
        (Box(0, 9, (1,), np.int64), lambda x: [9 * SIGN["on"](x)], {}),
        (Discrete(3, start=-1), lambda x: 2 * SIGN["on"](x) - 1, {}),
        (MultiDiscrete([2, 3]), lambda x: [x[0] > 0, 2 * (x[1] > 0)], {}),
        (MultiBinary(2), lambda x: x > 0, {}),
        (Tuple([Box(0, 10, (1,)), Discrete(2)]), lambda x: (SIGN["level"](x), SIGN["on"](x)), {}),
        (Dict(on=Discrete(2), level=Box(0, 10, (1,))), lambda x: {k: SIGN[k](x) for k in SIGN}, {}),
    ],
)
def test_every_action_space_is_cloned_from_a_file_without_a_step(space, teacher, settings):
    env = Bandit(space, lambda *_: 0.0)
    shown = recording(teacher, env, 300)
    agent = train(env, demonstrations=shown, steps=0, **settings)
    assert (len(env.actions), agent.steps) == (300, 0)
    for seen in np.float32([[0.6, -0.5], [-0.6, 0.5]]):
        ours, theirs = (arrays_of(x) for x in (agent.predict(seen), teacher(seen)))
        assert all(ours[key] == pytest.approx(theirs[key] * 1, abs=0.3) for key in theirs)


@pytest.mark.parametrize("settings", [{}, {"distribution": "beta"}, {"std": "state_dependent"}])
def test_the_first_std_is_the_error_of_the_clone(settings):
    rng, env = np.random.default_rng(0), Bandit(Box(-2, 2, (1,)), lambda *_: 0.0)
    shown = recording(lambda x: [0.3 * x[0] + 0.4 * rng.normal()], env, 1500)
    agent = train(env, demonstrations=shown, steps=0, **settings)
    actions = agent.predict(np.zeros((2000, 2)), stochastic=True)
    assert actions.std() == pytest.approx(np.hypot(0.4, 0.1), rel=0.2)


def test_a_std_that_the_user_gives_is_kept():
    shown = recording(towards_zero, Drift, 3)
    agent = train(Drift, demonstrations=shown, steps=0, initial_std=0.7)
    assert agent.distribution([[0, 0, 0]]).stddev[0].tolist() == pytest.approx([0.7] * 3)


def test_a_runs_own_settings_repeat_it_and_those_of_another_get_a_notice(cli, said):
    how = {"demonstrations": recording(towards_zero, Drift, 3), "steps": 32, "envs": 2}
    first = train(f"{WORLDS}:Drift", out="a", **how)
    assert weights(train(None, config="a/settings.toml")) == weights(first)
    assert not said()
    train(f"{WORLDS}:Drift", out="b", steps=32)
    train(None, config="b/settings.toml", **how)
    assert "critic_epochs, critic_layer_norm, damping, initial_std, max_kl" in said()
    flags = "--demonstrations", "shown.npz", "--demonstrations", "shown.npz", "--steps", 0
    assert "of 6 episodes" in cli("train", f"{WORLDS}:Drift", *flags, "--workers", 1)[2]


def test_a_teachers_steps_count_and_it_labels_the_states_of_the_clone():
    class Counted(Drift):
        steps = 0

        def step(self, action):
            Counted.steps += 1
            return super().step(action)

    asked = []

    def teacher(observation):
        asked.append(Counted.steps)
        return towards_zero(observation)

    agent, rows = train_with_rows(Counted, demonstrations=teacher, steps=1000, envs=1)
    assert Counted.steps == agent.steps == 1000
    assert len(asked) == 1000 - rows[0]["batch_size"] <= 250
    assert len(set(asked)) < 0.7 * len(asked)  # the others were labelled afterwards


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_workers_and_a_resume_change_no_bit_and_the_teacher_is_not_needed_again(algo):
    settings = {"steps": 600, "envs": 2, "demonstrations": towards_zero, **ALGORITHMS[algo]}
    settings |= (
        {"updates_per_step": 4, "steps": 900} if "warmup_steps" in settings else {"batch_size": 128}
    )
    whole = train(Drift, algo, workers=2 if algo == "trpo" else 1, **settings)
    train(Drift, algo, out="run", callback=stop_at(1), **settings)
    assert rows_in("run")[-1]["steps"] < settings["steps"]
    assert weights(ss.resume("run", Drift, quiet=True)) == weights(whole)


@pytest.mark.parametrize("algo", ["soft-trpo", "vracer"])
def test_a_replay_buffer_keeps_the_demonstrations(algo):
    result = ss.evaluate(towards_zero, Drift, 10, record=True)
    replay = train(Drift, algo, demonstrations=result, steps=200, **ALGORITHMS[algo]).learner.replay
    kept = set(replay.rewards(replay.newest_steps(replay.used)).astype(np.float32))
    assert kept >= {np.float32(x) for each in result.trajectories for x in each.rewards}


def test_the_critic_is_fitted_before_the_policy_moves():
    settings = {"env_args": {"counter": True, "terminates": True}, "gamma": 0.9}
    shown = ss.evaluate("random", Steady, 20, record=True, env_args=settings["env_args"])
    agent = train(Steady, demonstrations=shown, steps=0, **settings)
    expected = [(1 - 0.9 ** (10 - time)) / 0.1 for time in (0, 5, 9)]
    assert [agent.value(time) for time in (0, 5, 9)] == pytest.approx(expected, abs=0.2)
    soft = ALGORITHMS["soft-trpo"] | {"critic_warmup": 1000, "demonstrations": towards_zero}
    assert train_with_rows(Drift, "soft-trpo", steps=400, **soft)[1][-1]["kl"] is None


@pytest.mark.parametrize("settings", [{"memory": "gru"}, {"see_previous": True}])
def test_a_policy_that_remembers_clones_a_teacher_that_does(settings):
    class Alternating(Counting):
        def predict(self, _):
            self.count += 1
            return self.count % 2

    shown = recording(Alternating, lambda: Steady(4), 20)
    agent = train(lambda: Steady(4), demonstrations=shown, steps=0, hidden=(8,), **settings)
    assert [agent.predict([1]) for _ in range(4)] == [1, 0, 1, 0]


def test_masks_and_vector_environments_work():
    def make():
        return gym.vector.SyncVectorEnv([lambda: Shelf(where="info")] * 2)

    _, rows = train_with_rows(make, demonstrations=lambda _, mask: mask.argmax(), steps=128)
    assert rows[0]["episode_return"] == 4


def test_an_imitation_is_a_run_that_exports_and_goes_on(cli):
    shown = recording(lambda x: int(x[2] + x[3] > 0), "CartPole-v1", 2)
    assert (
        cli("train", "CartPole-v1", "--demonstrations", shown, "--steps", 0, "--out", "a")[0] == 0
    )
    assert ss.evaluate("a", episodes=2).mean > 400
    assert cli("export", "a", "--out", "a.c")[0] == 0
    Path(shown).unlink()
    assert ss.resume("a", steps=64, workers=1, quiet=True).steps == 64


SPACES = Spaces.of(Box(-9, 9, (2,)), Box(-1, 1, (1,)))
CLEAN = "episode,obs_0,obs_1,action,reward\n1,0.5,2,1,-1.25\n1,1.5,3,0,2\n2,-1,4,-0.25,3\n"
COMMAS = CLEAN.replace(",", ";").replace(".", ",")


def read(text, encoding="utf-8", columns=((), ())):
    Path("log.csv").write_bytes(text.encode(encoding))
    episodes = read_csv_log(Path("log.csv"), SPACES, *columns)
    return [(x.observations.tolist(), x.actions.tolist(), x.rewards.tolist()) for x in episodes]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n") + ",,,,\r\n\r\n", "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ", ").upper(), "utf-8"),
        (COMMAS, "utf-8"),
        (CLEAN.replace("episode", "episode_id").replace("reward", "rewards"), "utf-8"),
        ("sep=;\n" + COMMAS.replace("reward", "reward;°C"), "cp1252"),
        ("\n".join(f'"{x}"' for x in COMMAS.split()).replace(";", '","'), "utf-8"),
        (",Action 0,Obs[1],Obs[0],reward,done\n0,1,2,.5,-125E-2,FALSE\n1,0,3,1.5,2,TRUE\n"
         "2,-0.25,4,-1,3,FALSE", "utf-8"),
    ],
)  # fmt: skip
def test_a_log_as_spreadsheets_save_it_is_the_clean_one(text, encoding):
    expected = [([[0.5, 2], [1.5, 3]], [[1], [0]], [-1.25, 2]), ([[-1, 4]], [[-0.25]], [3])]
    assert read(text, encoding) == expected


def test_columns_of_any_name_are_taken_in_the_order_given():
    text = "valve,T (K),level,reward\n0.5,1,2,0"
    assert read(text, columns=(["level,T (K)"], ["Valve"])) == [([[2, 1]], [[0.5]], [0])]
    with pytest.raises(ss.InputError, match=r"no column 'valv'\. Did you mean valve"):
        read(text, columns=(["level", "T (K)"], ["valv"]))
    with pytest.raises(ss.InputError, match="observation_columns"):
        read(text)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("obs_1", "other", "no column obs_1"),
        ("obs_1", "obs_0", "obs_"),
        ("1.5", "NaN", "line 3: obs_0 is 'NaN'"),
        ("1.5", "", "line 3: obs_0 is empty"),
        ("1.5", "#DIV/0!", "line 3: obs_0 is '#DIV/0!'"),
        ("1.5", '"1,500"', "line 3.*decimal mark"),
        (",2\n", ',"2\n', "quotation mark"),
        ("\n1,1.5", "\n2,0,0,0,0\n1,1.5", "take turns"),
        ("1.5", "1,5", "line 3: it has 6 cells"),
        ("-0.25", "1.5", "line 4: the action action = 1.5 is outside"),
        (CLEAN.partition("\n")[2], "", "a line for each step"),
    ],
)
def test_a_fault_in_a_log_is_named_with_its_line(old, new, cause):
    with pytest.raises(ss.InputError, match=cause):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize("algo", ["trpo", "soft-trpo"])
@pytest.mark.parametrize("reward", ["reward", "other"])
def test_a_log_with_or_without_rewards_starts_a_run(algo, reward):
    Path("log.csv").write_text(CLEAN.replace("reward", reward))
    env = Bandit(Box(-1, 1, (1,)), lambda *_: 0.0, Box(-9, 9, (2,)))
    settings = ALGORITHMS[algo] | {"steps": 70, "max_kl": 1e-6}
    agent = train(env, algo, demonstrations="log.csv", **settings)
    assert agent.predict([-1, 4]) == pytest.approx([-0.25], abs=0.1)


@pytest.mark.parametrize("name", ["log.csv", "shown.npz"])
def test_a_file_too_large_for_memory_is_named_with_its_size(name, monkeypatch):
    Path("log.csv").write_text(CLEAN)
    recording(towards_zero, Drift, 1)
    monkeypatch.setattr("surestep.data.recording.usable_memory", lambda: 100)
    with pytest.raises(ss.InputError, match=f"{name} holds .* GB"):
        train(Drift, demonstrations=name, steps=0)


def test_loading_a_recording_runs_no_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    np.savez("objects.npz", observations=np.array([Trap()]), actions=np.zeros((1, 3)))
    Path("pickle.npz").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("empty.npz", "w"):
        pass
    for name in ("objects.npz", "pickle.npz", "empty.npz"):
        with pytest.raises(ss.InputError, match=name):
            train(Drift, demonstrations=name, steps=0, out="run")
    assert not Path("ran").exists()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Drift, {"demonstrations": towards_zero, "steps": 0}, "takes steps in the environment"),
        (Drift, {"steps": 0}, "steps must be at least 1"),
        (Drift, {"demonstrations": "none.csv"}, "no file none.csv"),
        (Drift, {"demonstrations": "log.xlsx"}, "Save it as CSV"),
        (Drift, {"demonstrations": np.zeros((2, 2))}, "bare table"),
        (Pair, {"demonstrations": lambda _: 0}, "has several"),
        ("Pendulum-v1", {"demonstrations": "shown.npz"}, "Episode 0 .* an action of shape"),
    ],
)
def test_what_cannot_be_imitated_is_named(env, settings, cause):
    recording(towards_zero, Drift, 1)
    with pytest.raises(ss.InputError, match=cause):
        train(env, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["trpo", "soft-trpo"])
def test_the_reactors_controller_is_beaten_without_a_trip(algo):
    example = runpy.run_path(str(ROOT / "examples" / "reactor.py"))
    steps, pid = 30_000 if algo == "trpo" else 8000, example["pid"]
    how = {"demonstrations": pid, "steps": steps, "log_info": "tripped"}
    agent, rows = train_with_rows(example["Reactor"], algo, **how)
    assert not any(row["info/tripped"] for row in rows)
    result = ss.evaluate(agent, episodes=30, baseline=pid)
    assert -result.mean < 0.7 * -result.baselines["pid"].mean


@pytest.mark.slow
def test_a_model_of_stable_baselines_is_a_baseline_and_a_teacher():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device="cpu").learn(2048)
    result = ss.evaluate("random", "CartPole-v1", baseline=model, record=True).baselines["PPO"]
    shown = result.trajectories[0]
    assert np.array_equal(model.predict(shown.observations, deterministic=True)[0], shown.actions)
    agent = train("CartPole-v1", demonstrations=model, steps=8000, max_kl=1e-9, workers=2)
    assert np.mean(agent.predict(shown.observations) == shown.actions) > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_data_set_that_minari_wrote_loads(monkeypatch, tmp_path):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    shown = ss.evaluate(lambda x: [-x[2] / 4], "Pendulum-v1", 3, record=True).trajectories
    buffers = [
        EpisodeBuffer(
            observations=np.vstack([x.observations, x.final_observation]),
            actions=x.actions,
            rewards=list(x.rewards),
            terminations=[False] * 200,
            truncations=[False] * 199 + [True],
        )
        for x in shown
    ]
    data = minari.create_dataset_from_buffers("mine/brake-v0", buffers, "Pendulum-v1")
    expected = weights(train("Pendulum-v1", demonstrations=shown, steps=0))
    for source in (data, "mine/brake-v0", tmp_path / "mine/brake-v0"):
        assert weights(train("Pendulum-v1", demonstrations=source, steps=0)) == expected
    with pytest.raises(ss.InputError, match="Minari data set mine/other-v0"):
        train("Pendulum-v1", demonstrations="mine/other-v0")


@pytest.mark.parametrize("has_state", [False, True])
def test_a_clone_of_a_teacher_with_a_hidden_state_is_called_poor(has_state, capsys):
    class Teacher:
        sign = 1

        def predict(self, observation):
            self.sign *= -1 if has_state else 1
            return [0.5 * self.sign]

    box = Box(-1, 1, (1,))
    run = {"demonstrations": Teacher(), "steps": 40, "demonstration_steps": 40, "hidden": (4,)}
    ss.train(lambda: Bandit(box, lambda *_: 0, box), envs=1, workers=1, **run)
    printed = capsys.readouterr().err
    assert ("put that state into the observation" in printed) == has_state
    assert ("Imitated for " in printed) == has_state

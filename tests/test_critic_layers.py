from pathlib import Path

import numpy as np
import pytest

import surestep as ss
from surestep.settings.presets import PRESETS
from tests.helpers import SMALL, train

OWN_LAYERS = {**SMALL, "critic_hidden": (5, 7), "critic_activation": "relu", "steps": 256}


def test_the_critic_has_layers_of_its_own():
    agent = train("Pendulum-v1", normalize_rewards=False, **OWN_LAYERS)
    arrays, seen = agent.to_archive().arrays, np.float32([0.6, -0.8, 2])
    row = (seen - arrays["normalizer/mean"]) / np.sqrt(arrays["normalizer/variance"])
    for layer, width in enumerate((5, 7, 1)):
        row = np.maximum(row - row.mean(), 0) / np.sqrt(row.var() + 1e-5) if layer else row
        row = arrays[f"critic/layers.{layer}.weight"] @ row + arrays[f"critic/layers.{layer}.bias"]
        assert len(row) == width
    assert agent.value(seen) - arrays["centering/offset"] == pytest.approx(row[0], rel=1e-4)
    assert arrays["policy/layers.0.weight"].shape == (16, 3)


def test_the_flag_takes_widths_as_hidden_does(cli):
    output = cli("train", "Pendulum-v1", "--critic-hidden", 5, 7, "--dry-run")[1]
    assert "critic_hidden=[5,7" in "".join(output.split())


def test_fine_tuning_keeps_them():
    origin = train("Pendulum-v1", **OWN_LAYERS)
    heir = train("Pendulum-v1", "ppo", init=origin, steps=256).algorithm
    assert (heir.critic_hidden, heir.critic_activation) == ((5, 7), "relu")
    with pytest.raises(ss.InputError, match="has critic_activation = 'relu'"):
        train("Pendulum-v1", init=origin, steps=256, critic_activation="tanh")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"critic_hidden": (64, 64), "critic_activation": "tanh"}),
        ({"critic": "linear"}, {"critic_hidden": (5,)}),
    ],
)
def test_fine_tuning_takes_settings_that_leave_the_kept_weights_their_meaning(before, after):
    origin = train("Pendulum-v1", steps=256, **before)
    heir = train("Pendulum-v1", init=origin, steps=256, **after)
    assert heir.algorithm.critic_hidden == after["critic_hidden"]


class Idle(ss.Learner):
    def update(self, batch):
        return {}


class HomeMade(ss.Algorithm):
    learner = Idle
    critic_hidden: int = 32
    critic_activation: str = "elu"


def test_an_algorithm_of_your_own_may_use_the_names_otherwise():
    origin = train("Pendulum-v1", HomeMade, steps=256)
    assert train("Pendulum-v1", HomeMade, init=origin, steps=256).algorithm.critic_hidden == 32
    assert train("Pendulum-v1", init=origin, steps=256).algorithm.critic_hidden is None


def test_a_huge_critic_is_refused_before_it_is_built(monkeypatch):
    archive = train("Pendulum-v1", **OWN_LAYERS).to_archive()
    archive.metadata["settings"]["critic_hidden"] = [4096] * 8
    archive.write(Path("agent.zip"))
    with pytest.raises(ss.InputError, match="weights do not fit its settings"):
        ss.Agent.load("agent.zip")
    monkeypatch.setattr("surestep.agent.sizes.usable_memory", lambda: 8e9)
    with pytest.raises(ss.InputError, match="These settings need about"):
        train("Pendulum-v1", critic_hidden=[4096] * 8)


def test_a_presets_other_layers_are_named_at_once_and_can_be_undone(monkeypatch):
    layers = {"critic_hidden": (128, 128), "critic_activation": "softsign"}
    monkeypatch.setitem(PRESETS, "large", layers | {"critic_epochs": 10})
    origin = train("Pendulum-v1", steps=256)
    run = {"init": origin, "preset": "large", "steps": 256}
    both = r"critic_hidden = \(64, 64\) and critic_activation = 'relu', .* from a preset"
    with pytest.raises(ss.InputError, match=both):
        train("Pendulum-v1", **run)
    heir = train("Pendulum-v1", critic_hidden=(64, 64), critic_activation="relu", **run)
    assert heir.algorithm.critic_epochs == 10

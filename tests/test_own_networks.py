import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten
from torch import distributions as td
from torch import nn

import surestep as ss
from surestep.algorithms.on_policy.trpo import PolicySurrogate
from tests import networks, worlds
from tests.helpers import (
    ON_POLICY,
    ROOT,
    SMALL,
    agent_for,
    collect,
    sampler_for,
    stop_at,
    train,
    weights,
)
from tests.networks import BOX_POLICIES, Whole

BOX, SEEN = Box(2, 10, (2,)), Box(-1, 1, (3,))
NAMED_MLP = f"{ROOT}/tests/networks.py:mlp"


def whole(name):
    output = "actions" if name == "actions" else "features"
    return {"network": lambda _: Whole(BOX_POLICIES[name]), "network_output": output}


def aim(best=(4, 7), space=BOX):
    target = flatten(space, best)
    return worlds.Bandit(space, lambda _, a: -abs(flatten(space, a) - target).sum(), SEEN)


@pytest.mark.slow
@pytest.mark.parametrize("network", [networks.noisy, networks.Sequences])
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_dropout_and_batch_norm_leave_the_ratio_at_one(network, memory, monkeypatch):
    ratios, gradient = [], PolicySurrogate.gradient
    new = slice(SMALL["batch_size"])  # reused steps follow, which an earlier policy chose
    monkeypatch.setattr(
        PolicySurrogate, "gradient", lambda s: ratios.append(s.ratios[new]) or gradient(s)
    )
    accepted = []
    train(
        partial(worlds.Drift, offset=5),
        steps=768,
        network=network,
        memory=memory,
        callback=lambda row, _: accepted.append(row["accepted"]),
        **SMALL,
    )
    assert accepted == [True] * 3
    np.testing.assert_allclose(ratios, 1, atol=1e-4)


@pytest.mark.parametrize(
    "chosen",
    [{"network": networks.noisy}, *(whole(name) for name in BOX_POLICIES)],
    ids=["torso", *BOX_POLICIES],
)
def test_all_that_moves_the_policy_is_inside_the_limit(chosen):
    with sampler_for(aim) as sampler:
        agent = agent_for(sampler, normalize_observations=False, learning_rate=0.1, **chosen)
        batch = collect(sampler, agent, 64).batch
    before, old_bits = agent.distribution(batch.observations), weights(agent)
    metrics = agent.learn(batch)
    after = agent.distribution(batch.observations)
    kl = td.kl_divergence(before, after).mean().item()
    assert 0.002 < kl == pytest.approx(metrics["kl"], rel=2e-3)
    assert kl <= 0.01 + 1e-6
    free = [name for name in old_bits if name.startswith("policy/") and name.endswith("free")]
    assert any(weights(agent)[name] != old_bits[name] for name in free)


def test_the_kl_is_that_of_the_users_own_distribution():
    agent = ss.Agent(
        ss.TRPO(normalize_observations=False), SEEN, BOX, network=whole("multivariate")["network"]
    )
    with sampler_for(aim) as sampler:
        batch = collect(sampler, agent, 64).batch
    with torch.no_grad():
        before = agent.network(torch.tensor(batch.observations))
        kl = agent.learn(batch)["kl"]
        after = agent.network(torch.tensor(batch.observations))
    assert 0 < kl == pytest.approx(td.kl_divergence(before, after).mean().item(), rel=1e-3)


def test_a_torso_shared_with_the_critic_is_refused_unless_it_is_frozen():
    shared = networks.mlp(SEEN)
    with pytest.raises(ss.InputError, match=r"same parameter 0.0.weight.*outside its trust region"):
        train(aim(), network=lambda _: nn.Sequential(shared, nn.Linear(8, 4)))
    before = shared.requires_grad_(False)[0].weight.clone()
    train(aim(), steps=256, network=lambda _: nn.Sequential(shared, nn.Linear(8, 4)))
    assert torch.equal(shared[0].weight, before)


def test_a_ready_made_module_is_copied_and_left_as_it_was():
    module = networks.mlp(SEEN)
    before = module[0].weight.clone()
    agent = train(aim(), steps=256, network=module)
    assert torch.equal(module[0].weight, before)
    assert module.training
    assert 0 < (agent.network[0].weight - before).abs().max() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", BOX_POLICIES)
def test_a_whole_policy_learns_the_best_action_in_the_environments_units(name):
    agent = train(aim(), steps=2400, batch_size=120, max_kl=0.2, **whole(name))
    np.testing.assert_allclose(agent.predict([0, 0, 0]), [4, 7], atol=0.4)
    agent.save("agent.zip")
    loaded = ss.Agent.load("agent.zip", whole(name)["network"])
    np.testing.assert_array_equal(loaded.predict([1, 0, 1]), agent.predict([1, 0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", [ss.TRPO(max_kl=0.2), ss.PPO(learning_rate=0.1)], ids=["trpo", "ppo"]
)
@pytest.mark.parametrize(
    ("space", "best", "finish"),
    [
        (Discrete(2, start=3), 4, lambda x, _: td.Categorical(probs=x.softmax(1))),
        (MultiBinary(2), np.int8([0, 1]), lambda x, _: td.Bernoulli(logits=x)),
        (MultiDiscrete([2, 2]), [1, 0], lambda x, y: [td.Categorical(logits=z) for z in (x, y)]),
        (
            Dict(a=Discrete(2), b=Box(-4, 4, (2,))),
            {"a": 1, "b": [1, -1]},
            lambda x, y: {"a": td.Categorical(logits=x), "b": td.Normal(y, 0.5)},
        ),
        (BOX, [4, 7], BOX_POLICIES["beta"]),
    ],
)
def test_a_whole_policy_may_choose_and_mix(algo, space, best, finish):
    agent = train(
        aim(best, space), algo, steps=1800, batch_size=120, network=lambda _: Whole(finish)
    )
    np.testing.assert_allclose(
        flatten(space, agent.predict([0, 0, 0])), flatten(space, best), atol=0.5
    )


def test_plain_actions_get_a_gaussian_around_them():
    settings = ss.TRPO(network_output="actions", initial_std=0.25)
    agent = ss.Agent(settings, SEEN, BOX, network=whole("actions")["network"])
    observations = torch.rand(4, 3)
    policy = agent.distribution(observations)
    np.testing.assert_allclose(policy.mean, agent.network(observations).detach(), rtol=1e-6)
    np.testing.assert_allclose(policy.stddev, 1)


def test_a_torso_gets_tensors_in_the_shape_of_what_it_may_see():
    class Spy(nn.Module):
        def __init__(self, space):
            super().__init__()
            spaces.append(space)

        def forward(self, observations):
            got[:] = [observations]
            return observations["rest"][0]

    picture = Box(0, 255, (8, 9, 3), np.uint8)
    space = Dict(eye=picture, rest=Tuple([Discrete(3, start=1), Box(0, 9, (2, 2))]), secret=SEEN)
    spaces, got = [], []
    agent = ss.Agent(ss.TRPO(critic_only="secret"), space, Discrete(2), network=Spy)
    assert [list(each) for each in spaces] == [["eye", "rest"], ["eye", "rest", "secret"]]
    pixels = picture.sample()
    agent.distribution([{"eye": pixels, "rest": (3, [[1, 2], [3, 4]])}])
    np.testing.assert_allclose(got[0]["eye"], pixels[None] / 255, rtol=1e-6)
    assert [each.tolist() for each in got[0]["rest"]] == [[[0, 0, 1]], [[[1, 2], [3, 4]]]]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ON_POLICY)
def test_the_seed_alone_decides_a_run_with_workers_and_a_stop(algo):
    run = partial(train, worlds.Drift, algo, steps=1000, network=NAMED_MLP, **{**SMALL, "envs": 5})
    random_state = torch.get_rng_state()
    expected = weights(run())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.rand(1)
    run(out="run", callback=stop_at(500), workers=2 if algo == "ppo" else 1)
    assert weights(ss.resume("run", worlds.Drift, quiet=True, workers=1)) == expected


@pytest.mark.slow
def test_a_network_that_cannot_be_sent_acts_from_this_process():
    class Unsendable(nn.Linear):
        def __init__(self, space):
            super().__init__(3, 8)

        def forward(self, observations):
            with lock:
                return super().forward(observations)

    lock = threading.Lock()
    settings = {"network": Unsendable, "memory": "gru", "eval_every": 512, "eval_episodes": 3}
    one, two = (train(worlds.Drift, steps=512, workers=n, **SMALL, **settings) for n in (1, 2))
    assert weights(one) == weights(two)


def test_a_saved_agent_asks_for_its_network_and_runs_no_named_code(cli):
    Path("net.py").write_text(Path(NAMED_MLP.partition(":")[0]).read_text())
    train("CartPole-v1", steps=64, network="net.py:mlp", out="named")
    train("CartPole-v1", steps=64, network=networks.mlp, out="object")
    train("CartPole-v1", steps=64, out="plain")
    for call, words in (
        (partial(ss.Agent.load, "named"), "network of its own, .*net.py:mlp.*Pass that again"),
        (partial(ss.evaluate, "named/agent.zip"), "network of its own"),
        (partial(ss.evaluate, "object"), "network of its own, 'mlp'"),
        (partial(ss.resume, "object"), r"network came from Python \(mlp\)"),
        (partial(ss.Agent.load, "object", lambda _: nn.Linear(4, 8)), "does not fit the saved"),
        (partial(ss.Agent.load, "plain", networks.mlp), "has the built-in network"),
        (partial(ss.resume, "plain", network=networks.mlp), "A run keeps its settings"),
    ):
        with pytest.raises(ss.InputError, match=words):
            call()
    assert (
        cli("eval", "named/agent.zip", "--network", "net.py:mlp")[1]
        == cli("eval", "named")[1]
        != ""
    )
    assert ss.resume("named", steps=128, network=networks.mlp, quiet=True).steps == 128
    Path("net.py").rename("moved.py")
    assert "no file" in cli("resume", "named", "--steps", 256)[2]
    assert cli("resume", "named", "--steps", 256, "--network", "moved.py:mlp")[0] == 0
    assert cli("eval", "named")[0] == 0


def mixture(mean, free):
    return td.MixtureSameFamily(
        td.Categorical(logits=free),
        td.Independent(td.Normal(mean[..., None].expand(-1, 2, 2), 1), 1),
    )


@pytest.mark.parametrize(
    ("network", "settings", "words"),
    [
        (3, {}, "network must be a function"),
        (lambda _: "net", {}, "must return a torch.nn.Module"),
        (lambda: nn.Identity(), {}, "Making the network raised TypeError"),
        (lambda _: nn.Linear(5, 2), {}, "tried on 13 observations of Box.* raised RuntimeError"),
        (lambda _: nn.GRU(3, 2), {}, "must return a tensor of as many rows"),
        (lambda _: nn.BatchNorm1d(3, track_running_stats=False), {}, "depends on the other rows"),
        (lambda _: Whole(lambda x, _: nn.functional.dropout(x)), {}, "different results"),
        (lambda _: Whole(lambda x, _: td.Normal(x[:, :1], 1)), {}, r"\(13, 1\), and not \(13, 2\)"),
        (lambda _: Whole(lambda x, _: td.Categorical(logits=x)), {}, r"shape \(13,\), and not"),
        (lambda _: Whole(mixture), {}, "MixtureSameFamily, for which torch has no closed-form KL"),
        (lambda _: Whole(lambda *x: networks.squash(*x, td.AffineTransform(0, 3))), {}, "bounds"),
        (whole("normal")["network"], {"memory": "gru"}, "memory = 'gru' needs a network that"),
        (lambda _: Whole(BOX_POLICIES["normal"]).requires_grad_(False), {}, "no parameter"),
        (None, {"network_output": "actions"}, "Pass network too"),
    ],
)
def test_a_network_that_cannot_work_is_refused_with_the_cause(network, settings, words):
    with pytest.raises(ss.InputError, match=words):
        ss.Agent(ss.TRPO(**settings), SEEN, BOX, network=network)


def test_changes_to_the_agents_module_reach_its_actions_and_its_mode_does_not():
    def network(_):
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2))

    settings = ss.TRPO(network_output="actions", batch_size=8)
    agent = ss.Agent(settings, SEEN, BOX, network=network)
    agent.predict([0, 0, 0])
    agent.network.train()[1].bias.data.fill_(8.0)
    np.testing.assert_allclose(agent.predict([0, 0, 0]), 8)
    assert agent.distribution([[1, 1, 1]] * 20).mean.std(0).max() < 1e-6
    agent.network[1].bias.requires_grad_(False)
    with pytest.raises(ss.InputError, match="frozen, unfrozen or added"):
        agent.distribution([[1, 1, 1]])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda _: nn.Sequential(nn.Linear(3, 4), nn.Hardsigmoid()), "no second derivative"),
        (lambda _: Whole(lambda x, _: td.Categorical(logits=x.detach())), "no gradient"),
        (lambda _: Whole(lambda x, _: td.Categorical(logits=x.squeeze())), "a batch of 1 "),
    ],
)
def test_a_network_that_would_fail_later_is_refused_at_once(network, message):
    with pytest.raises(ss.InputError, match=message):
        ss.Agent(ss.TRPO(), SEEN, Discrete(2), network=network)


def test_a_beta_with_peaks_at_both_ends_predicts_its_mean():
    network = Whole(lambda x, y: td.Beta(0 * x + 0.1, 0 * y + 0.9))
    agent = ss.Agent(ss.TRPO(), SEEN, BOX, network=network)
    np.testing.assert_allclose(agent.predict([0, 0, 0]), 2 + 0.1 * 8, rtol=1e-5)


def test_the_callers_torch_modes_do_not_stop_learning():
    torch.set_default_dtype(torch.float64)
    try:
        agent = ss.Agent(ss.TRPO(memory="gru", batch_size=8), SEEN, BOX)
        agent.predict(torch.zeros(3, requires_grad=True))
        with torch.inference_mode():
            for step in range(8):
                agent.act([0, 0, 0])
                row = agent.observe(step, [0, 0, 0], False, False)
    finally:
        torch.set_default_dtype(torch.float32)
    assert row["accepted"]

"""The replay buffer, and what ReF-ER keeps in it."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import surestep as ss
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.data.batch import StepSizes
from surestep.data.replay_buffer import Episode, OpenEpisodes, ReplayBuffer
from surestep.maths.returns import VALUE
from surestep.rollout.trajectories import Decision, TrajectoryBuilder
from tests.helpers import random_rows
from tests.test_refer_rules import brute_force_retrace


def buffer_of(rows, state_size=0, **options):
    return ReplayBuffer(SimpleNamespace(step_sizes=StepSizes(1, state_size, 1, 1)), rows, **options)


def with_refer(rows, reward_scale=1.0, **settings):
    learner = SimpleNamespace(reward_scale=SimpleNamespace(scale=reward_scale))
    refer = ReFERReplay(learner, ss.RACER(replay_size=rows, ratio_clip=4, **settings))
    refer.attach(buffer_of(rows, estimates=refer.estimate_columns, on_evict=refer.on_evict))
    return refer.replay, refer


def remember(refer, rows, values, advantages, ratios):
    importance = SimpleNamespace(ratios=ratios, near=refer.rules.near(ratios))
    refer.remember(rows, Estimates(values, advantages, importance))


def episode(first, length, terminates, state_size=0):
    """Its observations count up from `first`, and so name their rows."""
    seen = np.arange(first, first + length + 1, dtype=np.float32)[:, None]
    return Episode(
        observations=seen,
        states=seen[:, :state_size],
        actions=seen[:-1],
        behaviour=seen[:-1],
        rewards=seen[:-1, 0] % 7,
        stops=(np.arange(length) == length - 1) & terminates,
    )


def names(buffer, rows):
    return buffer.observations[rows, 0].astype(int).tolist()


ADD = st.tuples(st.integers(1, 9), st.booleans())


@given(st.lists(ADD | st.integers(1, 30), min_size=20, max_size=60))
def test_the_far_count_equals_a_recount_and_only_whole_oldest_episodes_leave(events):
    (buffer, refer), kept, ratios, stream = with_refer(30), deque(), {}, np.random.default_rng(0)
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            length, terminates = event
            new_rows = buffer.newest_steps(
                buffer.add_episode(episode(100 * number, length, terminates))
            )
            remember(refer, new_rows, *np.ones((3, length), np.float32))
            kept.append((range(100 * number, 100 * number + length), length + (not terminates)))
            while sum(rows for _, rows in kept) > 30:
                kept.popleft()
        elif kept:
            rows = buffer.draw(stream, event)
            new = np.exp(stream.normal(0, 2, event)).astype(np.float32)
            remember(refer, rows, new, new, new)
            ratios |= dict(zip(names(buffer, rows), new, strict=True))
        steps = [name for own, _ in kept for name in own]
        rows = buffer.newest(30)
        assert names(buffer, rows[~buffer.is_tail(rows)]) == steps
        far = sum(not 0.2 < ratios.get(name, 1) < 5 for name in steps)
        assert (refer.far.count, buffer.steps) == (far, len(steps))
    incremental = refer.far.count
    refer.refresh()
    assert refer.far.count == incremental


def test_a_recount_applies_the_annealed_bound():
    buffer, refer = with_refer(20)
    buffer.add_episode(episode(0, 4, False))
    remember(refer, np.arange(4), *[np.float32([1, 2, 4, 6])] * 3)
    assert refer.far_fraction == 0.25
    refer.rules.steps = 2_000_000  # c_max is 3
    refer.refresh()
    assert refer.far_fraction == 0.5


@pytest.mark.parametrize("uses_ratios", [True, False])
@pytest.mark.parametrize("terminates", [True, False])
def test_swept_targets_are_the_brute_force_sum_across_the_rings_end(terminates, uses_ratios):
    returns = "retrace" if uses_ratios else "gae"
    buffer, refer = with_refer(32, reward_scale=2, gamma=0.9, trace_lambda=0.8, returns=returns)
    buffer.add_episode(episode(0, 20, True))
    rows = buffer.newest(buffer.add_episode(stored := episode(100, 20, terminates)))
    buffer.add_episode(episode(200, 5, False))
    values, advantages, logs = random_rows(3, 20)
    remember(refer, rows[:20], values, advantages, np.exp(logs))
    buffer.numbers[rows[20:], VALUE] = 3
    refer.renew_targets(buffer.used)
    if not uses_ratios:
        advantages, logs = 0 * advantages, 0 * logs
    estimates = values, advantages, np.exp(logs), 0 if terminates else 3
    expected = brute_force_retrace(0.5 * stored["rewards"], *estimates, 0.9, 0.8)
    assert refer.stored_targets(rows[:20]) == pytest.approx(expected, abs=1e-4)


def test_a_last_steps_next_observation_is_its_own_episodes_last():
    buffer = buffer_of(20)
    for first, terminates in ((0, False), (100, True), (200, False)):
        buffer.add_episode(episode(first, 2, terminates))
    steps = np.unique(buffer.draw(np.random.default_rng(0), 200))
    assert names(buffer, steps) == [0, 1, 100, 101, 200, 201]
    going_on = steps[buffer.goes_on(steps)]
    assert names(buffer, buffer.after(going_on)) == [1, 2, 101, 201, 202]


@pytest.mark.parametrize("run", [1, 4])
def test_every_step_is_as_likely_as_any_other(run):
    buffer = buffer_of(24, state_size=1)
    for number, length in enumerate((9, 1, 12, 5)):
        buffer.add_episode(episode(100 * number, length, length == 12, state_size=1))
    rows = buffer.draw(np.random.default_rng(0), 90_000, run)
    counts = np.unique(rows, return_counts=True)[1]
    assert counts == pytest.approx(np.full(18, 5000), rel=0.06)
    steps = buffer.read(rows[:500])
    follows = np.delete(np.diff(steps.observations[:, 0], prepend=0), steps.first_rows)
    assert set(follows) == {1}


def feed(open_episodes, lengths, steps, chunk=7):
    """Streams whose observation is 1000 times their number, plus the step of their episode."""
    builder, ready = TrajectoryBuilder(), []
    for step in range(steps):
        for stream, length in enumerate(lengths):
            time, nothing = step % length, np.zeros(0, np.float32)
            row = np.float32([1000 * stream + time])
            decision = Decision(row, nothing, row, row, nothing)
            builder.record(stream, decision, 1.0, row + 1, False, time == length - 1)
        if step % chunk == chunk - 1:
            ready += open_episodes.take(builder.drain().batch)
    return [each["observations"][:, 0].tolist() for each in ready]


def test_segments_are_joined_into_whole_episodes():
    ready = feed(OpenEpisodes(1000, 0), lengths=(10, 25), steps=28)
    assert ready == [list(range(11)), list(range(11)), list(range(1000, 1026))]


def test_an_endless_episode_is_stored_in_truncated_parts():
    ready = feed(OpenEpisodes(40, 0), lengths=(10**9,), steps=35, chunk=35)
    assert ready == [list(range(first, first + 11)) for first in (0, 10, 20)]


def test_many_streams_do_not_keep_their_steps_waiting():
    ready = feed(OpenEpisodes(400, 0), lengths=[900] * 30, steps=14)
    assert 30 * 14 - sum(len(each) - 1 for each in ready) <= 100

from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surestep.data.replay_buffer import Backup, Episode, Layout, OpenEpisodes, ReplayBuffer
from surestep.maths import ReFER
from surestep.rollout.trajectories import Decision, TrajectoryBuilder
from tests.helpers import random_rows
from tests.test_refer_rules import brute_force_retrace


def memory_of(rows, state_size=0):
    return ReplayBuffer(Layout(rows, 1, state_size, 1, 1))


def refresh(memory, rows, values, advantages, ratios):
    memory.refresh(rows, values, advantages, ratios, ReFER(1, 1).near(ratios))


def episode(first, length, terminates, state_size=0):
    """Its observations count up from `first`, and so name their rows."""
    seen = np.arange(first, first + length + 1, dtype=np.float32)[:, None]
    stops = (np.arange(length) == length - 1) & terminates
    return Episode(seen, seen[:, :state_size], seen[:-1], seen[:-1], seen[:-1, 0] % 7, stops)


def names(memory, rows):
    return memory.observations[rows, 0].astype(int).tolist()


ADD = st.tuples(st.integers(1, 9), st.booleans())


@given(st.lists(ADD | st.integers(1, 30), min_size=20, max_size=60))
def test_the_far_count_equals_a_recount_and_only_whole_oldest_episodes_leave(events):
    memory, kept, ratios, stream = memory_of(30), deque(), {}, np.random.default_rng(0)
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            length, terminates = event
            memory.add(episode(100 * number, length, terminates))
            kept.append((range(100 * number, 100 * number + length), length + (not terminates)))
            while sum(rows for _, rows in kept) > 30:
                kept.popleft()
        elif kept:
            rows = memory.draw(stream, event)
            new = np.exp(stream.normal(0, 2, event)).astype(np.float32)
            refresh(memory, rows, new, new, new)
            ratios |= dict(zip(names(memory, rows), new, strict=True))
        steps = [name for own, _ in kept for name in own]
        rows = memory.newest(30)
        assert names(memory, rows[~memory.is_tail(rows)]) == steps
        far = sum(not 0.2 < ratios.get(name, 1) < 5 for name in steps)
        assert (memory.far.count, memory.steps) == (far, len(steps))
    incremental = memory.far.count
    memory.recount(ReFER(1, 1))
    assert memory.far.count == incremental


def test_a_recount_applies_the_annealed_bound():
    memory = memory_of(20)
    memory.add(episode(0, 4, False))
    refresh(memory, np.arange(4), *[np.float32([1, 2, 4, 6])] * 3)
    assert memory.far_fraction == 0.25
    memory.recount(ReFER(1, 1, steps=2_000_000))  # c_max is 3
    assert memory.far_fraction == 0.5


@pytest.mark.parametrize("uses_ratios", [True, False])
@pytest.mark.parametrize("terminates", [True, False])
def test_swept_targets_are_the_brute_force_sum_across_the_rings_end(terminates, uses_ratios):
    memory = memory_of(32)
    memory.add(episode(0, 20, True))
    rows = memory.newest(memory.add(stored := episode(100, 20, terminates)))
    memory.add(episode(200, 5, False))
    values, advantages, logs = random_rows(3, 20)
    refresh(memory, rows[:20], values, advantages, np.exp(logs))
    memory.refresh_tails(rows[20:], 3.0)
    memory.sweep(rule := Backup(0.5, 0.9, 0.8, uses_ratios))
    if not uses_ratios:
        advantages, logs = 0 * advantages, 0 * logs
    estimates = values, advantages, np.exp(logs), 0 if terminates else 3
    expected = brute_force_retrace(0.5 * stored.rewards, *estimates, 0.9, 0.8)
    assert memory.targets(rows[:20], rule) == pytest.approx(expected, abs=1e-4)


def test_a_last_steps_next_observation_is_its_own_episodes_last():
    memory = memory_of(20)
    for first, terminates in ((0, False), (100, True), (200, False)):
        memory.add(episode(first, 2, terminates))
    steps = np.unique(memory.draw(np.random.default_rng(0), 200))
    assert names(memory, steps) == [0, 1, 100, 101, 200, 201]
    going_on = steps[memory.goes_on(steps)]
    assert names(memory, memory.after(going_on)) == [1, 2, 101, 201, 202]


@pytest.mark.parametrize("run", [1, 4])
def test_every_step_is_as_likely_as_any_other(run):
    memory = memory_of(24, state_size=1)
    for number, length in enumerate((9, 1, 12, 5)):
        memory.add(episode(100 * number, length, length == 12, state_size=1))
    rows = memory.draw(np.random.default_rng(0), 90_000, run)
    counts = np.unique(rows, return_counts=True)[1]
    assert counts == pytest.approx(np.full(18, 5000), rel=0.06)
    steps = memory.read(rows[:500])
    follows = np.delete(np.diff(steps.observations[:, 0], prepend=0), steps.first_rows)
    assert set(follows) == {1}


def feed(open_episodes, lengths, steps, chunk=7):
    """Streams whose observation is 1000 times their number, plus the step of their episode."""
    journal, ready = TrajectoryBuilder(), []
    for step in range(steps):
        for stream, length in enumerate(lengths):
            time, nothing = step % length, np.zeros(0, np.float32)
            row = np.float32([1000 * stream + time])
            move = Decision(row, nothing, row, row, nothing)
            journal.record(stream, move, 1.0, row + 1, False, time == length - 1)
        if step % chunk == chunk - 1:
            ready += open_episodes.take(journal.drain().batch)
    return [each.observations[:, 0].tolist() for each in ready]


def test_segments_are_joined_into_whole_episodes():
    ready = feed(OpenEpisodes(1000, 0), lengths=(10, 25), steps=28)
    assert ready == [list(range(11)), list(range(11)), list(range(1000, 1026))]


def test_an_endless_episode_is_stored_in_truncated_parts():
    ready = feed(OpenEpisodes(40, 0), lengths=(10**9,), steps=35, chunk=35)
    assert ready == [list(range(first, first + 11)) for first in (0, 10, 20)]


def test_many_streams_do_not_keep_their_steps_waiting():
    ready = feed(OpenEpisodes(400, 0), lengths=[900] * 30, steps=14)
    assert 30 * 14 - sum(len(each) - 1 for each in ready) <= 100

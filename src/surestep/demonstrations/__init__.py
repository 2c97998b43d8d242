"""Starting an agent from a controller or its logs, for the setting `demonstrations`.

1. The teacher's episodes are read, or played.
2. The policy is fitted to its actions, which is behaviour cloning. Its std follows from its error.
3. A teacher that can be called then labels the states that the clone reaches, and the clone is
   fitted again (DAgger; Ross, Gordon and Bagnell 2011, arXiv 1011.0686).
4. The learner takes the episodes in: it fits its critic to them, or keeps them to replay.
"""

import math
import statistics
from collections.abc import Callable

import numpy as np

from surestep.agent import Agent
from surestep.data.trajectory import Trajectory
from surestep.demonstrations.cloning import Clone
from surestep.demonstrations.examples import Examples
from surestep.errors import InputError
from surestep.evaluation.policies import Player
from surestep.nets.actor import Actor
from surestep.storage.run_folder import SHARED_POLICY
from surestep.util.formatting import figure

ROUND_EPISODES, ROUND_STEPS = 3, 600  # a round has at least both, if the budget allows
_POOR_CLONE = (
    " That is a poor copy. If the teacher has a state, such as an integrator, put that state into "
    "the observation."
)
# Plays the episodes of these numbers, with sampled actions or not, and cuts each at some steps.
Play = Callable[[Player, range, bool, int], list[Trajectory]]


def imitate_recording(agent: Agent, trajectories: list[Trajectory], keeps_std: bool) -> str:
    """Clone recorded episodes, and return a sentence on the result."""
    if not (trajectories := [each for each in trajectories if len(each)]):
        raise InputError("The demonstrations hold no step.")
    examples, clone = Examples.of(agent, trajectories), Clone(agent, keeps_std)
    clone.halve_the_noise()  # nobody shows it how to recover from the noise
    clone.fit(examples)
    clone.hand_over(examples)
    count = len(trajectories)
    episodes = f"{count:,} episodes" if count > 1 else "one episode"
    return f"Cloned {len(examples):,} steps of {episodes}{_mean_return(trajectories)}. {clone}"


def imitate_teacher(
    agent: Agent,
    teacher: Player,
    actor: Actor,
    play: Play,
    budget: int,
    keeps_std: bool,
    say: Callable[[str], None],
) -> str:
    """Clone a teacher within a budget of steps, and return a sentence on the result.

    `actor` is the teacher's. The agent counts the steps and the episodes as its own. `say` gets a
    line after each round that leaves more to do.
    """
    rounds, clone, pupil = (
        _Rounds(play, budget),
        Clone(agent, keeps_std),
        Player("clone", {SHARED_POLICY: agent}),
    )
    shown = rounds.play(teacher, is_sampled=False)
    clone.fit(examples := Examples.of(agent, shown))
    while rounds.have_room:
        tried = rounds.play(pupil, is_sampled=True)
        own, has_failed = Examples.of(agent, tried).labelled_by(actor), _has_failed(tried, shown)
        is_close = clone.is_close_on(own)
        if is_close and has_failed:  # then the noise is to blame
            clone.halve_the_noise()
        clone.fit(examples := examples.followed_by(own))
        if is_close and not has_failed:
            break
        say(f"Imitated for {rounds.steps:,} steps. {clone}")
    clone.hand_over(examples)
    agent.steps, agent.episodes = agent.steps + rounds.steps, agent.episodes + rounds.episodes
    taught, advice = sum(map(len, shown)), "" if clone.is_close else _POOR_CLONE
    return (
        f"Cloned {teacher.name} from {taught:,} steps of its own{_mean_return(shown)}, and "
        f"{rounds.steps - taught:,} of the clone's. {clone}{advice}"
    )


class _Rounds:
    """Plays whole episodes within a budget. Which ones does not depend on the workers."""

    def __init__(self, play: Play, budget: int) -> None:
        self._play, self._budget = play, budget
        self.steps = self.episodes = 0

    @property
    def have_room(self) -> bool:
        """Whether the budget still holds an episode of the usual length."""
        return self._budget - self.steps >= self.steps / self.episodes

    def play(self, player: Player, is_sampled: bool) -> list[Trajectory]:
        """Play a round, of at most half the steps that are left."""
        allowed, played = math.ceil((self._budget - self.steps) / 2), list[Trajectory]()
        while (left := allowed - sum(map(len, played))) > 0:
            count = 1
            if self.episodes:
                usual = self.steps / self.episodes
                wanted = max(ROUND_EPISODES - len(played), (ROUND_STEPS - allowed + left) / usual)
                count = min(math.ceil(wanted), int(left / usual) or int(not played))
            if count < 1:
                break
            numbers = range(self.episodes, self.episodes + count)
            # A round's only episode may use the other half, so that a long one is seen whole.
            cap = left if played or not self.episodes else self._budget - self.steps
            new = self._play(player, numbers, is_sampled, cap // count)
            self.steps, self.episodes = self.steps + sum(map(len, new)), self.episodes + count
            played += new
        return played


def _has_failed(tried: list[Trajectory], shown: list[Trajectory]) -> bool:
    """Return whether an episode of the clone terminated, and was worse than any of the teacher's.

    If the teacher's terminate too, that is how the task ends, and no sign of a failure.
    """
    worst = min(map(_return_of, shown))
    ended = [] if any(x.terminated for x in shown) else [x for x in tried if x.terminated]
    return any(_return_of(each) < worst for each in ended)


def _return_of(episode: Trajectory) -> float:
    return math.nan if episode.rewards is None else float(np.sum(episode.rewards))


def _mean_return(trajectories: list[Trajectory]) -> str:
    returns = [_return_of(x) for x in trajectories if x.rewards is not None]
    return (
        f" (return {figure(statistics.fmean(returns))})"
        if returns
        else " (with no rewards, so only the policy learns)"
    )

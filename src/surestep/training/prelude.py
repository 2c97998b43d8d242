"""What a new run does before its first batch: it imitates a teacher, and plays its baselines.

Both use the environments that are about to train, so that no further one is needed.
"""

from collections.abc import Callable, Collection
from typing import Any

from surestep.agent import Agent
from surestep.data.trajectory import Trajectory
from surestep.demonstrations import imitate_recording, imitate_teacher
from surestep.demonstrations.sources import episodes_in, has_a_log, teacher_in
from surestep.diagnostics.history import INFO, Baselines
from surestep.envs.info_totals import sum_of
from surestep.errors import InputError
from surestep.evaluation import Evaluation
from surestep.evaluation.policies import Player, with_distinct_names
from surestep.rollout.evaluation import EvaluationRequest
from surestep.rollout.sampler import Sampler
from surestep.settings.algorithms import Algorithm
from surestep.settings.limits import COST
from surestep.settings.run import MAX_EPISODES, EvalSettings, Experiment
from surestep.settings.unused import notify_of_unused
from surestep.training.trainer import RunOptions
from surestep.util.formatting import as_text, figure
from surestep.util.notices import notify

DEMONSTRATION_STEPS = 20_000  # the most that imitating a teacher takes by default


class Prelude:
    """Opens a new run's teacher and baselines, which fails before any environment is made.

    Args:
        experiment: The run's settings.
        options: They say which of those the user gave.
        say: Prints a line of the progress display.
    """

    def __init__(
        self, experiment: Experiment, options: RunOptions, say: Callable[[str], None]
    ) -> None:
        self._experiment, self._given, self._say = experiment, options.given, say
        self._source = source = experiment.demonstrations
        self._teacher = None if source is None else teacher_in(source)
        if self._teacher and not experiment.steps:
            name = self._teacher.name
            raise InputError(f"Imitating {name} takes steps in the environment, and steps is 0.")
        facts = {"has_teacher": self._teacher, "has_log": has_a_log(source)}
        notify_of_unused([experiment], options.chosen, **facts)
        players = [Player.of(each, EvalSettings()) for each in experiment.baseline]
        self._baselines = with_distinct_names(players)

    def with_its_defaults(self, algorithm: Algorithm) -> Algorithm:
        """Return the settings with the defaults of any clone. Name those that a file displaces."""
        if self._source is None:
            return algorithm
        defaults, given = algorithm.after_cloning(), algorithm.model_fields_set
        copied = {x for x in given - self._given if x in (*defaults, "initial_std")}
        if names := sorted(x for x in copied if getattr(algorithm, x) != defaults.get(x)):
            notify(
                "setting",
                f"The settings from another run's file include {', '.join(names)}. Leave those out "
                "to get the more careful defaults for demonstrations.",
            )
        return algorithm.replace(**{x: defaults[x] for x in defaults.keys() - given})

    def imitate(
        self, agent: Agent, sampler: Sampler, on_cpu: bool, total: int, keeps_std: bool
    ) -> None:
        """Start a new agent from any demonstrations, within the run's `total` of steps."""
        if self._source is None:
            return None
        label, experiment = sampler.config.label, self._experiment
        if sampler.groups.is_multi_agent:
            raise InputError(f"demonstrations are for one agent, and {label} has several.")
        if not (teacher := self._teacher):
            episodes = episodes_in(self._source, agent.spaces, experiment)
            self._say(f"Imitating {sum(map(len, episodes)):,} recorded steps.")
            return self._say(imitate_recording(agent, episodes, keeps_std))

        def play(player: Player, numbers: range, is_sampled: bool, cap: int) -> list[Trajectory]:
            # These numbers keep the episodes apart from those of any evaluation.
            numbers = range(numbers.start + MAX_EPISODES, numbers.stop + MAX_EPISODES)
            how: dict[str, Any] = {"records": True, "cap": cap}
            return self._play(player, numbers, is_sampled, sampler, on_cpu, **how).trajectories

        budget = experiment.demonstration_steps or min(-(-total // 4), DEMONSTRATION_STEPS)
        budget, actor = min(budget, total), teacher.actor(sampler.groups, label)
        self._say(f"Imitating {as_text(teacher.name)}, in at most {budget:,} steps.")
        return self._say(imitate_teacher(agent, teacher, actor, play, budget, keeps_std, self._say))

    def play_baselines(self, sampler: Sampler, on_cpu: bool, costs: Collection[str]) -> Baselines:
        """Evaluate each baseline, and return its figures under the names of the metrics."""
        figures, numbers = Baselines(), range(self._experiment.eval_episodes)
        for player in self._baselines:
            result = self._play(player, numbers, False, sampler, on_cpu, tuple(map(sum_of, costs)))
            name, means = as_text(player.name), result.info_means
            figures[name] = {INFO + key: x for key, x in means.items()}
            figures[name] |= {
                COST + key: means[sum_of(key)] for key in costs if sum_of(key) in means
            }
            figures[name]["episode_return"] = result.mean
            figures[name]["reward_per_step"] = sum(result.returns) / sum(result.lengths)
            self._say(f"Baseline {name}: return {figure(result.mean)}.")
        return figures

    def _play(
        self,
        player: Player,
        numbers: range,
        is_sampled: bool,
        sampler: Sampler,
        on_cpu: bool,
        further_info: tuple[str, ...] = (),
        **how: Any,
    ) -> Evaluation:
        seed, log_info = self._experiment.seed, self._experiment.log_info + further_info
        player.notify_if_unlike(sampler.record)
        actor = player.actor(sampler.groups, sampler.config.label, on_cpu)
        how |= {"borrows": True, "log_info": log_info}
        request = EvaluationRequest(actor, numbers, seed, is_sampled or player.is_random, **how)
        return Evaluation.of(sampler.play(request), log_info)

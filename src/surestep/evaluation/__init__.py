"""The public function `evaluate`: playing whole episodes with a policy, and with its baselines."""

import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from surestep.agent import Agent
from surestep.config import merge, pick, setting_names
from surestep.data.recording import check_recording_path, write_recording
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.info_totals import sum_of
from surestep.envs.instances import EnvConfig
from surestep.envs.multi_agent import groups_of
from surestep.envs.pitfalls import notify_of_wrappers
from surestep.envs.record import EnvRecord
from surestep.errors import InputError, as_path, brief, log
from surestep.evaluation import plotting, rendering
from surestep.evaluation.policies import Player, with_distinct_names
from surestep.evaluation.results import Difference as Difference
from surestep.evaluation.results import Evaluation as Evaluation
from surestep.rollout.evaluation import EPISODE_CAP, Episode, EvaluationRequest, play_episodes
from surestep.settings.base import unknown_setting
from surestep.settings.files import lost_object, written
from surestep.settings.limits import limits_of, overshoot
from surestep.settings.run import EnvSettings, EvalSettings, Operation
from surestep.util.formatting import figure
from surestep.util.machine import one_thread
from surestep.util.native_exit import failing_on_exit
from surestep.util.notices import notify, said_once
from surestep.workers import open_sampler

CAP_NOTICE = (
    f"The environment has no time limit, so evaluation episodes were cut at {EPISODE_CAP:,} steps. "
    "--max-episode-steps sets another limit."
)
AnyPath = str | os.PathLike[str]


@said_once()
@failing_on_exit()
def evaluate(
    agent: Any,
    env: Any = None,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    baseline: Any = None,
    log_info: str | Sequence[str] | None = None,
    stochastic: bool | None = None,
    render: bool | None = None,
    workers: int | None = None,
    video: AnyPath | None = None,
    plot: AnyPath | None = None,
    record: AnyPath | bool = False,
    **settings: Any,
) -> Evaluation:
    """Play whole episodes, and return their statistics. An agent takes its most likely action.

    Args:
        agent: The policy. That is an agent, an agent file, a run folder, or the dict of agents that
            `train` gave; a function from an observation to an action; an object with `predict`;
            "file.py:name" for one of those two; or "random".
        env: Anything that `train` takes. The default is the environment that it was trained on.
        episodes: How many to play. The default is 10.
        seed: Decides where the episodes start. The default is 0.
        baseline: Another policy, or a list of them, that plays the same episodes for comparison.
        log_info: Keys of a step's `info` to report for each episode, such as "overshoot:max".
        stochastic: Whether to sample the agent's actions, as in training.
        render: Whether to show the episodes, in a window or as text.
        workers: The number of processes that play the episodes. The default is 1.
        video: A file to film the episodes in, such as "walk.mp4".
        plot: A file to draw the episodes in, such as "episodes.png".
        record: True keeps the episodes in the result's `trajectories`. A name such as
            "episodes.npz" also writes them there.
        **settings: Any other flag of `surestep eval`, as a keyword, such as `env_args`.

    Returns:
        The episodes' returns and lengths, and what else was asked for.
    """
    given = merge(
        {"env": env, "episodes": episodes, "seed": seed, "baseline": baseline},
        {"log_info": log_info, "stochastic": stochastic, "render": render, "workers": workers},
        settings,
    )
    known = setting_names(EnvSettings, EvalSettings)
    if name := min(given.keys() - known, default=None):
        raise unknown_setting(name, known)
    options, writers = pick(EvalSettings, given), _writers(plot, record)
    player = Player.of(agent, options)
    others = [Player.of(each, EvalSettings(device=options.device)) for each in options.baseline]
    others = with_distinct_names(others, taken=player.name)
    trained = next(filter(None, (x.first_agent for x in (player, *others))), None)
    limits = limits_of(trained and trained.algorithm)
    options = options.replace(
        log_info=tuple(dict.fromkeys((*options.log_info, *map(sum_of, limits))))
    )
    # A baseline's record must not change an environment that the user names.
    knows_env = player.first_agent if "env" in given else trained
    env_factory = _env_factory_for(knows_env, pick(EnvSettings, given))

    with _opened(env_factory, options, Path(video) if video else None) as stage:
        for each in (player, *others):
            each.notify_if_unlike(stage.record, is_named=each is not player)

        def play(who: Player, stochastic: bool, is_shown: bool, records: bool) -> Evaluation:
            request = EvaluationRequest(
                who.actor(stage.groups, env_factory.label),
                range(options.episodes),
                options.seed,
                stochastic or who.is_random,
                trained.curriculum_level if trained else None,
                expects_masks=bool(who.first_agent and who.first_agent.was_masked),
                log_info=options.log_info,
                records=records,
            )
            played = Evaluation.of(stage.play(request, is_shown), options.log_info, who.name)
            return replace(played, limits=limits)

        records = bool(record or plot)
        result = play(player, options.stochastic, True, records)
        baselines = {x.name: play(x, options.stochastic, False, records) for x in others}
        if not options.stochastic and _did_better_in_training(player, result):
            _notify_if_better(play(player, True, False, False), result)
    gaps = {name: Difference.between(result.returns, x.returns) for name, x in baselines.items()}
    result = replace(result, baselines=baselines, differences=gaps)
    if any(each.capped for each in (result, *baselines.values())):
        log.warning(CAP_NOTICE)
    for entry in (x for x in options.log_info if x not in result.info_means):
        notify("info", f"No episode had a number for {entry!r} in its info.")
    if overshoot(result.costs, limits) and player.first_agent and not options.stochastic:
        notify(
            "limit",
            "These episodes break a limit. Training holds sampled actions to it, which may keep it "
            "where the most likely one does not: compare with --stochastic.",
        )
    for write in writers:
        write(result, env_factory.label)
    return result


def _writers(plot: Any, record: Any) -> list[Callable[[Evaluation, str], None]]:
    """Return what writes each file that is asked for. A bad name is refused before any step."""
    writers: list[Callable[[Evaluation, str], None]] = []
    if not (record is None or isinstance(record, bool)):
        check_recording_path(path := as_path(record, "record"))
        writers.append(lambda result, _: write_recording(result.trajectories, path))
    if plot is not None:
        plotting.check_plot_path(picture := as_path(plot, "plot"))
        writers.append(partial(plotting.plot, path=picture))
    return writers


def _did_better_in_training(player: Player, result: Evaluation) -> bool:
    """Return whether an agent's last episodes of training, with sampled actions, were better."""
    recent = player.first_agent.recent_returns if player.first_agent else []
    if min(len(recent), len(result.returns)) < 2:
        return False
    variance = statistics.variance(recent) / len(recent) + result.std**2 / len(result.returns)
    return statistics.fmean(recent) - result.mean > 2 * math.sqrt(variance)


def _notify_if_better(sampled: Evaluation, likeliest: Evaluation) -> None:
    if Difference.between(sampled.returns, likeliest.returns).low > 0:
        notify(
            "sampling",
            f"Sampled actions do clearly better than the most likely one: {figure(sampled.mean)} "
            f"against {figure(likeliest.mean)} on the same episodes. --stochastic samples them.",
        )


def _env_factory_for(agent: Agent | None, given: EnvSettings) -> EnvFactory:
    if agent:
        return recorded_env_factory(agent, given)
    if given.env is None:
        raise InputError("Only an agent knows its environment. Name one with --env.")
    return EnvFactory.of(given)


def recorded_env_factory(agent: Agent, given: EnvSettings) -> EnvFactory:
    """Return the recorded environment with the user's changes, or another that the user gives."""
    recorded = agent.env_settings
    if recorded.central_critic:
        given = given.replace(central_critic=True)  # it is part of the agent's observation space
    changes = {name: getattr(given, name) for name in given.model_fields_set}
    if given.env is not None:
        env_factory = EnvFactory.of(given)
        changes["env"] = env = env_factory.settings.env
        if recorded.env not in (env, written(env)):
            if unused := [name for name, value in recorded if value and name not in changes]:
                log.warning(f"Another env is given, so the run's {', '.join(unused)} are not used.")
            return env_factory
    elif recorded.env is None:
        raise InputError(
            "The agent records no environment. Name one with --env, or for a simulator that calls "
            "us, run: surestep serve --policy RUN --episodes N --launch CMD"
        )
    if not agent.env_is_trusted:
        _refuse_unnamed_code(recorded, changes)
    return EnvFactory.of(EnvSettings(**merge(dict(recorded), changes)))


def _refuse_unnamed_code(recorded: EnvSettings, changes: dict[str, Any]) -> None:
    """Refuse to run code that only an agent file names, since the file may be a stranger's."""
    is_plain_id = isinstance(recorded.env, str) and ":" not in recorded.env
    needed = [] if is_plain_id or "env" in changes else [("--env", recorded.env)]
    if "wrappers" not in changes:
        needed += [("--wrapper", wrapper) for wrapper in recorded.wrappers]
    if flags := [f"{flag} {brief(name, 500)}" for flag, name in needed if not lost_object(name)]:
        raise InputError(
            "The agent file names code, which is run only if you name it too. "
            f"If you trust it, pass {' '.join(flags)}"
        )


class _Stage(NamedTuple):
    """Open environments. `play` takes a request, and whether to render or film its episodes."""

    groups: Groups
    record: EnvRecord
    play: Callable[[EvaluationRequest, bool], list[Episode]]


@contextmanager
def _opened(env_factory: EnvFactory, options: EvalSettings, video: Path | None) -> Iterator[_Stage]:
    """Make the environments, in workers or in this process."""
    render = options.render
    if options.workers > 1:
        if render or video or env_factory.is_instance:
            raise InputError("Rendering, a video, or a ready-made environment needs workers = 1.")
        workers = Operation(workers=min(options.workers, options.episodes))
        with open_sampler(EnvConfig(env_factory, 0, options.seed), workers) as sampler:
            yield _Stage(sampler.groups, sampler.record, lambda request, _: sampler.play(request))
        return
    if video and render:
        raise InputError("Choose one of --video and --render.")
    if video:
        rendering.check_video_path(video)
    modes = ("rgb_array",) if video else rendering.WATCHING_MODES

    def play(request: EvaluationRequest, is_shown: bool) -> list[Episode]:
        if is_shown and video:
            with rendering.filming(env, video) as show:
                return play_episodes(env, request, env_factory, show)
        if is_shown and render:
            return play_episodes(env, request, env_factory, partial(rendering.show_as_text, env))
        return play_episodes(env, request, env_factory)

    with env_factory.reserved(), ExitStack() as stack:
        is_drawn = video or render
        env = rendering.make_rendering(env_factory, modes) if is_drawn else env_factory.make()
        stack.callback(env_factory.release, env)
        stack.enter_context(one_thread())
        notify_of_wrappers(env, env_factory.label)
        record = EnvRecord.of(env, *env_factory.makers())
        yield _Stage(groups_of(env, env_factory.label), record, play)

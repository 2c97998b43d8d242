"""The public function `evaluate`: playing whole episodes with a trained agent."""

import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from surestep.agent import Agent, Agents, saving
from surestep.config import merge, pick, read_config, setting_names
from surestep.envs.contract import highest_level
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.instances import EnvConfig
from surestep.envs.multi_agent import groups_of
from surestep.envs.pitfalls import notify_of_wrappers
from surestep.envs.record import EnvRecord
from surestep.errors import InputError, brief, log
from surestep.evaluation import rendering
from surestep.nets.actor import Actor
from surestep.rollout.evaluation import EPISODE_CAP, Episode, EvaluationRequest, play_episodes
from surestep.rollout.grouped_actor import actor_for
from surestep.settings.base import unknown_setting
from surestep.settings.files import lost_object, written
from surestep.settings.run import EnvSettings, EvalSettings, Operation
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from surestep.util.machine import one_thread
from surestep.util.native_exit import failing_on_exit
from surestep.util.notices import said_once
from surestep.workers import open_sampler

CAP_NOTICE = (
    f"The environment has no time limit, so evaluation episodes were cut at {EPISODE_CAP:,} steps. "
    "--max-episode-steps sets another limit."
)


@dataclass(frozen=True)
class Evaluation:
    """The result of an evaluation. Returns are undiscounted, and in the environment's own units.

    Attributes:
        mean: The mean of `returns`.
        std: Their standard deviation.
        returns: One for each episode.
        lengths: Each episode's steps.
        capped: How many episodes never ended, and were cut.
        level: The curriculum level that was played, if the environment has a curriculum.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int
    level: int | None = None

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        returns = [episode.reward for episode in episodes]
        return cls(
            statistics.fmean(returns),
            statistics.pstdev(returns),
            returns,
            [episode.length for episode in episodes],
            sum(episode.capped for episode in episodes),
            highest_level(episode.level for episode in episodes),
        )


@said_once()
@failing_on_exit()
def evaluate(
    agent: Agent | Agents | str | os.PathLike[str],
    env: Any = None,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    video: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Play whole episodes with the most likely action, and return their statistics.

    Args:
        agent: An agent, an agent file or a run folder; or the dict of agents that `train` gave.
        env: Anything that `train` takes. The default is the environment that it was trained on.
        episodes: How many to play. The default is 10.
        seed: Decides where the episodes start. The default is 0.
        video: A file to record the episodes in, such as "walk.mp4".
        **settings: Any other flag of `surestep eval`, as a keyword.
    """
    given = merge({"env": env, "episodes": episodes, "seed": seed, **settings})
    known = setting_names(EnvSettings, EvalSettings)
    if name := min(given.keys() - known, default=None):
        raise unknown_setting(name, known)
    options = pick(EvalSettings, given)
    agents = opened_agents(agent, options)
    first = next(iter(agents.values()))
    env_factory = recorded_env_factory(first, pick(EnvSettings, given))

    def request_for(groups: Groups, record: EnvRecord) -> EvaluationRequest:
        actor, numbers = _actor_for(agents, groups, env_factory.label), range(options.episodes)
        record.notify_if_unlike(first.env_record)
        how = options.seed, options.stochastic, first.curriculum_level
        return EvaluationRequest(actor, numbers, *how, expects_masks=first.was_masked)

    if options.workers == 1:
        with env_factory.reserved():
            path = Path(video) if video else None
            played = _play_here(env_factory, request_for, options.render, path)
    elif options.render or video or env_factory.is_instance:
        raise InputError("Rendering, a video, or a ready-made environment needs workers = 1.")
    else:
        workers = min(options.workers, options.episodes)
        with open_sampler(
            EnvConfig(env_factory, 0, options.seed), Operation(workers=workers)
        ) as sampler:
            played = sampler.play(request_for(sampler.groups, sampler.record))
    result = Evaluation.of(played)
    if result.capped:
        log.warning(CAP_NOTICE)
    return result


def opened_agents(run: Any, options: EvalSettings) -> Agents:
    """Return the agents by their policies' names. A single agent or file has the shared one's."""
    if isinstance(run, dict) and run:
        return {name: opened_agent(agent, options) for name, agent in run.items()}
    is_folder = isinstance(run, str | os.PathLike) and os.path.isdir(run)
    names = RunFolder(run).saved_policies() if is_folder else []
    return {name: opened_agent(run, options, name) for name in names or [SHARED_POLICY]}


def opened_agent(run: Any, options: EvalSettings, policy: str = SHARED_POLICY) -> Agent:
    """Return an agent as it is, or load one from a file or from a run folder's `policy`."""
    if isinstance(run, Agent):
        return run
    if not isinstance(run, str | os.PathLike):
        raise InputError(
            f"agent must be an Agent, an agent file or a run folder; got {brief(run)}."
        )
    folder, code = RunFolder(run), {"network": options.network, "algo": options.algo}
    file = saving.agent_file(run, policy)
    if not folder.settings.is_file():
        return Agent.load(file, device=options.device, **code)
    # The user's own record, as `train --config` would take it: the code that it names may run.
    recorded = read_config(folder.settings, options.algo)
    named = {name: recorded.get(name) for name in code if not lost_object(recorded.get(name))}
    agent = Agent.load(file, device=options.device, **merge(named, code))
    agent.env_settings, agent.env_is_trusted = pick(EnvSettings, recorded), True
    return agent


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


def _actor_for(agents: Agents, groups: Groups, label: str) -> Actor:
    """Return the actor for an environment's groups, once each has an agent that fits it."""
    if len(groups) == 1 and (len(agents) == 1 or SHARED_POLICY in agents):
        agents = {SHARED_POLICY: agents.get(SHARED_POLICY) or next(iter(agents.values()))}
    if len(groups) == 1 and len(agents) > 1:
        raise InputError(
            f"{label} has one policy, and the run has {', '.join(agents)}: name one, such as "
            f"policies/{min(agents)}.zip."
        )
    if agents.keys() != groups.keys():
        raise InputError(
            f"{label} needs an agent for each of {', '.join(groups)}. Pass their run folder, or a "
            "dict with those keys."
        )
    for name, agent in agents.items():
        if mismatch := agent.spaces.mismatch(groups[name].spaces):
            raise InputError(f"The agent does not fit {label}, whose {mismatch}.")
    return actor_for(groups, {name: agents[name].actor(len(groups) > 1) for name in groups})


def _play_here(
    env_factory: EnvFactory,
    request_for: Callable[[Groups, EnvRecord], EvaluationRequest],
    render: bool,
    video: Path | None,
) -> list[Episode]:
    """Play the episodes in this process, and show or record them if that is asked for."""
    if video and render:
        raise InputError("Choose one of --video and --render.")
    if video:
        rendering.check_video_path(video)
    modes = ("rgb_array",) if video else rendering.WATCHING_MODES
    env = rendering.make_rendering(env_factory, modes) if video or render else env_factory.make()
    with ExitStack() as stack:
        stack.callback(env_factory.release, env)
        stack.enter_context(one_thread())
        notify_of_wrappers(env, env_factory.label)
        record = EnvRecord.of(env, *env_factory.makers())
        request = request_for(groups_of(env, env_factory.label), record)
        show: Callable[[int], None] = lambda _: None  # noqa: E731
        if video:
            show = stack.enter_context(rendering.filming(env, video))
        elif render:
            show = partial(rendering.show_as_text, env)
        return play_episodes(env, request, env_factory, show)

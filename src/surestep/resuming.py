"""The public function `resume`, which continues a run of `train` or of `serve`."""

import os
from dataclasses import replace
from typing import Any

from surestep.agent import Agent, Agents
from surestep.config import RunConfig, gather, merge, pick
from surestep.errors import InputError, brief
from surestep.evaluation import recorded_env_factory
from surestep.serving.training import ServedTrainer
from surestep.settings.run import EnvSettings, Experiment
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.continuation import continue_run
from surestep.training.env_trainer import EnvTrainer
from surestep.training.trainer import Callback, RunOptions, RunResult, Trainer, shared_settings


def resume(
    run: str | os.PathLike[str] | Agent | Agents,
    env: Any = None,
    steps: int | float | str | None = None,
    network: Any = None,
    callback: Callback | None = None,
    *,
    quiet: bool = False,
    **settings: Any,
) -> Agent:
    """Continue a run, and return its agent, or its agents by name if it has several policies.

    Args:
        run: The run folder, or an agent in memory. That agent itself learns on, with its settings,
            optimisers and replay buffer, from fresh episodes.
        env: The environment, if it was a Python object or has moved.
        steps: A new total. The default is the run's own. An agent in memory needs one.
        network: Your own network, if it was a Python object or has moved. An algorithm of your
            own is likewise passed as `algo`.
        callback: Is called as `callback(row, agent)` with each metrics row, as in `train`.
        quiet: Whether to hide the progress.
        **settings: Any other flag of `surestep resume`, as a keyword. An agent in memory takes
            those of `train` that are not the algorithm's, such as `out` and `envs`.
    """
    given = {"env": env, "steps": steps, "network": network, **settings}
    options = RunOptions(callback=callback, quiet=quiet)
    if isinstance(run, Agent | dict):
        agents = {SHARED_POLICY: run} if isinstance(run, Agent) else dict(run)
        return _resume_agents(agents, given, options).for_the_caller()
    return resume_run(run, given, options).for_the_caller()


def _resume_agents(agents: Agents, given: dict[str, Any], options: RunOptions) -> RunResult:
    """Start a run whose first state is that of agents in memory."""
    if not (agents and all(isinstance(each, Agent) for each in agents.values())):
        raise InputError(f"run must be a path, an agent, or a dict of agents; got {brief(agents)}.")
    first, values = next(iter(agents.values())), gather(given)
    state = RunState(
        steps=sum(agent.steps for agent in agents.values()),
        episodes=sum(agent.episodes for agent in agents.values()),
        env_attributes=dict(first.env_attributes),
    )
    own = {"algo": type(first.algorithm), "seed": first.seed, "fast": first.fast}
    own["device"] = first.device
    fixed = {*own, *dict(first.algorithm), "network", "init", "steps_per_env"}
    if name := min(values.keys() & fixed, default=None):
        raise InputError(f"An agent keeps its {name}. For a new one, use train(init=agent).")
    if first.is_training:
        raise InputError("The agent is in the middle of a run. Resume it once that has returned.")
    total = pick(Experiment, values).steps if "steps" in values else None
    if total is None or total <= state.steps:
        raise InputError(
            f"The agent has taken {state.steps:,} steps. steps is its new total, so it must be "
            f"more; got {'none' if total is None else f'{total:,}'}."
        )
    if out := values.pop("out", None):
        options = replace(options, folder=RunFolder(out))
        RunFolder(out).refuse_if_taken()
    env_settings = recorded_env_factory(first, pick(EnvSettings, values)).settings
    was = first.env_settings.env
    if first.experiment and (env_settings.env is was or env_settings.env == was):
        kept = ("eval_every", "eval_episodes", "eval_env", "eval_env_args", "log_info")
        own |= {name: getattr(first.experiment, name) for name in kept}
        if "num_envs" not in values.get("env_args", {}):
            own["envs"] = first.experiment.envs
    config = RunConfig.from_values(merge(own, shared_settings(agents), values, dict(env_settings)))
    names = {"network": first.network_name} if first.network_name else {}
    return EnvTrainer(
        config, replace(options, checkpoint=(agents, state), names_to_record=names)
    ).run()


def resume_run(
    run: str | os.PathLike[str], given: dict[str, Any], options: RunOptions
) -> RunResult:
    """Continue a run with the trainer that its stored settings call for."""
    values = gather(given)
    token = values.pop("token", None)

    def make_trainer(config: RunConfig, options: RunOptions) -> Trainer:
        if config.serving:
            return ServedTrainer(config, options, token)
        if token is not None:
            raise InputError("token is a setting of `surestep serve`, and this run is not served.")
        return EnvTrainer(config, options)

    return continue_run(make_trainer, RunFolder(run), values, options)

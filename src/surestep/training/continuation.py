"""Continuing the run that a folder holds, with the same settings."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from surestep.agent import Agents
from surestep.config import RunConfig, merge, read_config, setting_names
from surestep.envs.factory import EnvFactory
from surestep.errors import InputError, brief, log
from surestep.nets.factory import present_device
from surestep.registry import BUILT_IN
from surestep.reporting.curve import Curve
from surestep.settings.algorithms import algorithm_class, is_built_in
from surestep.settings.files import lost_object, refuse_if_lost, written_settings
from surestep.settings.help import Auto
from surestep.settings.run import Operation
from surestep.settings.serving import Serving, drop_unused_by_serve
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState, read_checkpoint
from surestep.training.logger import save_agents
from surestep.training.trainer import RunOptions, RunResult, Trainer, shared_settings
from surestep.util.stopping import Reason

# The user's code may have moved, or may never have had a name.
_MAY_MOVE = ["env", "env_args", "wrappers", "eval_env", "eval_env_args", "network", "algo"]


def continue_run(
    make_trainer: Callable[[RunConfig, RunOptions], Trainer],
    folder: RunFolder,
    given: dict[str, Any],
    options: RunOptions,
    *,
    is_resubmission: bool = False,
) -> RunResult:
    """Lock the folder, check the given settings against the stored ones, and train on.

    A resubmission repeats the command that began the run, and must agree with that command.
    """
    if not folder.settings.is_file():
        raise InputError(f"{folder.path} holds no run to resume: it has no settings.toml.")
    folder.refuse_users_own_settings()
    with folder.claimed():
        stored = read_config(folder.settings, given.get("algo"))
        stored.pop("out", None)
        before, config = _stored_and_new_config(folder, stored, given, is_resubmission)
        checkpoint = _read_checkpoint(folder, config)
        if checkpoint and _is_finished(checkpoint[1], config.experiment.steps):
            return _already_finished(folder, config, *checkpoint)

        # A Python object may stand in for a name, but the folder should keep the name.
        written = written_settings(config.values())
        names = {
            name: stored[name]
            for name in ("env", "network", "algo")
            if lost_object(written.get(name)) and not lost_object(stored[name])
        }
        if "env" in names:
            names |= dict(before.env)
            if not _accepts(config.env.env, config.env.env_args):  # the object has them built in
                config = replace(config, env=config.env.replace(env_args=given.get("env_args", {})))
        options = replace(
            options, folder=folder, is_claimed=True, checkpoint=checkpoint, names_to_record=names
        )
        return make_trainer(config, options).run()


def _stored_and_new_config(
    folder: RunFolder, stored: dict[str, Any], given: dict[str, Any], is_resubmission: bool
) -> tuple[RunConfig, RunConfig]:
    """Return the run's settings as they were, and with the changes that are allowed."""
    was_served = stored.get("serve")
    if is_resubmission and was_served != given.get("serve"):
        command = "serve" if was_served else "train"
        raise InputError(f"{folder.path} holds a run of `{command}`. Choose another --out.")
    _check_algorithm(folder, stored.get("algo", "trpo"), given.get("algo"))
    if was_served:
        given = drop_unused_by_serve(given, given)
    config = RunConfig.from_values(merge(stored, given))
    # The stored algorithm's code may be gone, so the given one's class reads the stored settings.
    before = replace(
        RunConfig.from_values({**stored, "algo": config.algo}), algo=stored.get("algo")
    )
    _check_changes(folder, before, config, is_resubmission)
    if is_resubmission and config.experiment.steps < before.experiment.steps:
        config = replace(config, experiment=before.experiment)  # the run has been extended since
    return before, config


def _is_finished(state: RunState, total: int) -> bool:
    """Return whether no further batch fits in the total. Refuses a total that has been passed."""
    if total < state.steps:
        raise InputError(
            f"The run has taken {state.steps:,} steps. steps is its new total, so it must be at "
            f"least that; got {total:,}."
        )
    return total - state.steps < max(len(state.env_checkpoints), 1) and not state.unfinished_row


def _check_algorithm(folder: RunFolder, stored: str, given: Any) -> None:
    """Refuse another algorithm. One class of the user's may stand in for another of the user's."""
    if given is None:
        return
    kind = algorithm_class(given)
    if stored != kind.name if is_built_in(kind) else stored in BUILT_IN:
        raise _changed(folder, "algo", stored, kind.name)


def _changed(folder: RunFolder, name: str, was: Any, now: Any) -> InputError:
    return InputError(
        f"{folder.path} holds a run with {name} = {brief(was)}, not {brief(now)}. "
        "A run keeps its settings; start another for new ones."
    )


def _check_changes(
    folder: RunFolder, before: RunConfig, config: RunConfig, is_resubmission: bool
) -> None:
    """Refuse a setting that differs from the stored one, unless a run may change it."""
    with suppress(InputError):  # the trainer will say what is wrong with the environment
        config = replace(config, env=EnvFactory.of(config.env).settings)
    old, new = (written_settings(each.values()) for each in (before, config))
    for name in config.values():
        was, now = old.get(name), new.get(name)
        if was == now or name in ("steps", *setting_names(Operation, Serving)):
            continue
        if is_resubmission or name not in _MAY_MOVE or was is None:
            raise _changed(folder, name, was, now)
        if not lost_object([was, now]):
            log.warning(f"The run goes on with {name} = {now!r}, in place of {was!r}.")


def _accepts(env: Any, arguments: dict[str, Any]) -> bool:
    """Return whether a function that makes an environment takes these keyword arguments."""
    try:
        inspect.signature(env).bind_partial(**arguments)
    except (TypeError, ValueError):
        return False
    return True


def _read_checkpoint(folder: RunFolder, config: RunConfig) -> tuple[Agents, RunState] | None:
    """Read the checkpoint, if there is one yet, and check that it was made with these settings."""
    if not folder.checkpoint.exists():
        if folder.saved_policies() or (folder.metrics.exists() and folder.metrics.stat().st_size):
            raise InputError(f"{folder.path} cannot be resumed: its checkpoint.zip is missing.")
        return None  # it was killed as it began
    refuse_if_lost("network", network := config.experiment.network)
    device = present_device(config.operation.device)
    own = config.serving.policy_config if config.serving else {}
    algorithm = None if own and is_built_in(type(config.algorithm)) else config.algorithm
    agents, state = read_checkpoint(folder.checkpoint, network, algorithm, device)
    agent = next(iter(agents.values()))
    saved = {**({} if own else shared_settings(agents)), "seed": agent.seed, "fast": agent.fast}
    if config.serving and config.algorithm.memory == "none":  # a client may have asked for it
        saved.pop("memory", None)
    saved["envs"] = len(state.env_checkpoints)
    for name, value in config.values().items():
        if name in saved and value not in (None, saved[name]) and not isinstance(value, Auto):
            raise InputError(
                f"{folder.path}/settings.toml has {name} = {brief(value)}, but the run was made "
                f"with {brief(saved[name])}. Put that back, or start another run."
            )
    return agents, state


def _already_finished(
    folder: RunFolder, config: RunConfig, agents: Agents, state: RunState
) -> RunResult:
    """Write again the files that are made from the last checkpoint, in case a kill came between."""
    for agent in agents.values():
        agent.env_settings, agent.env_is_trusted = config.env, True
    save_agents(folder, agents)
    if folder.metrics.exists():
        Curve(folder, config).on_save()
    return RunResult(agents, Reason.FINISHED, state, folder)

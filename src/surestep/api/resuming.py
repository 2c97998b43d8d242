"""Continuing the run that a folder holds."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any

from surestep.agent import Agent
from surestep.api.running import Job, Outcome
from surestep.envs.recipe import EnvRecipe
from surestep.errors import InputError, brief, log
from surestep.report.curve import Curve
from surestep.settings.plan import Plan, merge, read_config, setting_names
from surestep.settings.record import lost_object, written, written_settings
from surestep.settings.run import Operation
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState, read_checkpoint
from surestep.training.loop import Callback
from surestep.training.stopping import Reason

# The environment is here because it may have moved, or may never have been a name.
_MAY_MOVE = ["env", "env_args", "wrappers"]


def continue_run(
    folder: RunFolder,
    given: dict[str, Any],
    callback: Callback | None,
    quiet: bool,
    *,
    is_resubmission: bool = False,
) -> Outcome:
    """A resubmission repeats the command that began the run, and must agree with it."""
    if not folder.settings.is_file():
        raise InputError(f"{folder.path} holds no run to resume: it has no settings.toml.")
    folder.refuse_users_own_settings()
    with folder.claimed():
        stored = read_config(folder.settings)
        stored.pop("out", None)
        before, plan = Plan.from_values(stored), Plan.from_values(merge(stored, given))
        _check_changes(folder, before, plan, is_resubmission)
        if is_resubmission and plan.experiment.steps < before.experiment.steps:
            plan = replace(plan, experiment=before.experiment)  # it has been extended since
        checkpoint = _read_checkpoint(folder, plan)
        if checkpoint:
            agent, state = checkpoint
            steps = plan.experiment.steps
            if steps < state.steps:
                raise InputError(
                    f"The run has taken {state.steps:,} steps. steps is its new total, so it must "
                    f"be at least that; got {steps:,}."
                )
            if steps - state.steps < len(state.positions) and not state.unfinished_row:
                return _already_finished(folder, plan, agent, state)

        # A Python object may stand in for a name, but the folder should keep the name.
        stands_in = lost_object(written(plan.env.env)) and not lost_object(before.env.env)
        if stands_in and not _accepts(plan.env.env, plan.env.env_args):  # they are built in
            plan = replace(plan, env=plan.env.replace(env_args=given.get("env_args", {})))
        return Job(
            plan,
            folder,
            callback,
            quiet,
            is_claimed=True,
            checkpoint=checkpoint,
            env_to_record=before.env if stands_in else None,
        ).run()


def _check_changes(folder: RunFolder, before: Plan, plan: Plan, is_resubmission: bool) -> None:
    with suppress(InputError):  # the job will say what is wrong with the environment
        plan = replace(plan, env=EnvRecipe.of(plan.env).settings)
    old, new = (written_settings(each.values()) for each in (before, plan))
    for name in plan.values():
        was, now = old.get(name), new.get(name)
        if was == now or name in ("steps", *setting_names(Operation)):
            continue
        if is_resubmission or name not in _MAY_MOVE:
            raise InputError(
                f"{folder.path} holds a run with {name} = {brief(was)}, not {brief(now)}. "
                "A run keeps its settings; start another for new ones."
            )
        if not lost_object([was, now]):
            log.warning(f"The run goes on with {name} = {now!r}, in place of {was!r}.")


def _accepts(env: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(env).bind_partial(**arguments)
    except (TypeError, ValueError):
        return False
    return True


def _read_checkpoint(folder: RunFolder, plan: Plan) -> tuple[Agent, RunState] | None:
    if not folder.checkpoint.exists():
        if folder.agent.exists() or (folder.metrics.exists() and folder.metrics.stat().st_size):
            raise InputError(f"{folder.path} cannot be resumed: its checkpoint.zip is missing.")
        return None  # it was killed as it began
    agent, state = read_checkpoint(folder.checkpoint)
    saved = {**dict(agent.algorithm), "seed": agent.seed, "fast": agent.fast}
    saved["envs"] = len(state.positions)
    for name, value in plan.values().items():
        if name in saved and value != saved[name]:
            raise InputError(
                f"{folder.path}/settings.toml has {name} = {brief(value)}, but the run was made "
                f"with {brief(saved[name])}. Put that back, or start another run."
            )
    return agent, state


def _already_finished(folder: RunFolder, plan: Plan, agent: Agent, state: RunState) -> Outcome:
    """A kill between the last checkpoint and the files made from it leaves those behind."""
    agent.env_settings, agent.env_is_trusted = plan.env, True
    agent.save(folder.agent)
    if folder.metrics.exists():
        Curve(folder, agent).on_save()
    return Outcome(agent, Reason.FINISHED, state, folder)

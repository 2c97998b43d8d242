"""Continuing the run that a folder holds."""

from dataclasses import replace
from typing import Any

from surestep.agent import Agent
from surestep.api.running import Job, Outcome
from surestep.envs.recipe import EnvRecipe
from surestep.errors import InputError, brief
from surestep.report.curve import Curve
from surestep.settings.plan import Plan, merge, read_config, setting_names
from surestep.settings.record import lost_object, written
from surestep.settings.run import EnvSettings, Operation
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState, read_checkpoint
from surestep.training.loop import Callback
from surestep.training.stopping import Reason

# The environment is here because its file may have moved, or it was never a name.
CHANGEABLE = ["steps", *setting_names(Operation, EnvSettings)]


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
    with folder.claimed():
        stored = read_config(folder.settings)
        stored.pop("out", None)
        before, plan = Plan.from_values(stored), Plan.from_values(merge(stored, given))
        _refuse_changes(folder, before, plan, is_resubmission)
        checkpoint = _read_checkpoint(folder, plan)
        if checkpoint:
            agent, state = checkpoint
            steps = plan.experiment.steps
            if steps < state.steps and not is_resubmission:
                raise InputError(
                    f"The run has taken {state.steps:,} steps. steps is its new total, so it must "
                    f"be at least that; got {steps:,}."
                )
            if steps - state.steps < len(state.positions):
                return _already_finished(folder, plan, agent, state)

        # A Python object may stand in for a name, but the folder should keep the name.
        stands_in = lost_object(written(plan.env.env)) and not lost_object(before.env.env)
        if stands_in:
            plan = replace(plan, env=plan.env.replace(env_args=given.get("env_args", {})))
        env_to_record = before.env if stands_in else None
        job = Job(plan, folder, callback, quiet, False, True, checkpoint, env_to_record)
        return job.run()


def _refuse_changes(folder: RunFolder, before: Plan, plan: Plan, is_resubmission: bool) -> None:
    changeable = CHANGEABLE
    if is_resubmission:
        changeable = ["steps", *setting_names(Operation)]
        plan = replace(plan, env=EnvRecipe.of(plan.env).settings)
    old = before.values()
    for name, value in plan.values().items():
        if name not in changeable and written(value) != written(old.get(name)):
            raise InputError(
                f"{folder.path} holds a run with {name} = {brief(old.get(name))}, not "
                f"{brief(value)}. A run keeps its settings; start another for new ones."
            )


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

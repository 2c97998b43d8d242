"""`serve`."""

import os
import sys
import time
from contextlib import ExitStack
from typing import Any

from surestep.agent import Agent
from surestep.config import merge, pick, setting_names
from surestep.errors import InputError, Interrupted, log
from surestep.evaluation.evaluate import opened_agent
from surestep.rollout.evaluation import EPISODE_CAP
from surestep.serving.evaluation import EvaluationBatcher, ServedEvaluation, awaited, evaluation_of
from surestep.serving.service import Service
from surestep.settings.algorithms import Algorithm
from surestep.settings.run import EvalSettings, Operation
from surestep.settings.serving import SERVED_DEFAULTS, Acting, Serving
from surestep.spaces import Spaces
from surestep.storage.run_folder import SHARED, RunFolder
from surestep.training.loop import Callback
from surestep.training.train import run_or_print
from surestep.util.machine import one_thread
from surestep.util.seeds import Purpose, rng_for
from surestep.util.stopping import SIGNALS, Stopper

SECONDS_PER_LINE = 15.0
_FOR_ACTING = ("seed", "device", "network", "algo")
_FOR_SIMULATORS = ("max_time", "step_timeout", "on_env_error", "max_env_restarts")


def serve(
    algo: Algorithm | type[Algorithm] | str | None = None,
    *,
    launch: str | list[Any] | None = None,
    copies: int | None = None,
    listen: str | int | None = None,
    token: str | None = None,
    policy: Agent | dict[str, Agent] | str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Any:
    """Learn from simulators that own their loop. Every flag of `surestep serve` is a keyword.

    Returns the agent. If clients named their policies, it returns a dict of agents by name.
    With `policy` it only acts, and with `episodes` too it returns an evaluation.
    """
    named = {"launch": launch, "copies": copies, "listen": listen, "token": token, "algo": algo}
    given = merge(named, settings)
    if policy is None:
        return run_or_print(for_learning(given), callback, quiet, resume, dry_run)
    others = {"callback": callback, "resume": resume or None, "dry_run": dry_run or None}
    return act_for_clients(merge(given, others, {"policy": policy}), quiet)


def for_learning(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & {"episodes", "stochastic", "json"}:
        raise InputError(f"{name} needs a saved policy: serve --policy RUN.")
    return {**given, "serve": True}


def act_for_clients(given: dict[str, Any], quiet: bool) -> ServedEvaluation | None:
    """Until the episodes are played, the launched simulators have all ended, or a stop."""
    known = *setting_names(Serving, Acting), *_FOR_ACTING, *_FOR_SIMULATORS, "out", "token"
    for name in sorted(given.keys() - known):
        raise InputError(f"serve does not learn when it is given a policy, so it takes no {name}.")
    acting, serving = pick(Acting, given), pick(Serving, given)
    operation = pick(Operation, SERVED_DEFAULTS | given)
    options = pick(EvalSettings, {name: given[name] for name in _FOR_ACTING if name in given})
    agents, episodes = _agents(acting.policy, options), acting.episodes or 0
    noise = rng_for(options.seed, Purpose.EVALUATION) if acting.stochastic else None
    cap = acting.max_episode_steps or EPISODE_CAP

    def new_batcher(policy: str, _: Spaces) -> EvaluationBatcher:
        agent = agents.get(policy, agents.get(None))
        if agent is None:
            held = ", ".join(name or "the shared one" for name in agents)
            raise InputError(f"The run has no such policy, only {held}.")
        return EvaluationBatcher(agent, noise, episodes, cap)

    with Stopper(operation.max_time) as stopper, one_thread(), ExitStack() as stack:
        folder = RunFolder(given["out"]) if "out" in given else None
        if folder:
            if folder.holds_run():
                raise InputError(f"{folder.path} holds a run. Choose another --out for these logs.")
            stack.enter_context(folder.claimed())
        service = stack.enter_context(Service(serving, operation, given.get("token"), new_batcher))
        logs = folder.simulators if folder else None
        service.open(logs, options.seed, 0, needs="episodes" if episodes else None, quiet=quiet)
        if episodes:
            _await_episodes(service, episodes, stopper, quiet)
            for unused in agents.keys() - service.batchers.keys() - {None}:
                log.warning(
                    f"No client asked for {unused or 'the shared policy'}, so it is left out."
                )
            return _evaluation(service.batchers, cap)
        while not (stopper.reason or (service.launcher and service.launcher.is_finished)):
            service.turn()
    if stopper.reason and stopper.reason in SIGNALS:
        raise Interrupted(f"Stopped by {stopper.reason.value}.")
    return None


def _agents(policy: Any, options: EvalSettings) -> dict[str | None, Agent]:
    """One agent, or one file, is under None: it acts for every name."""
    if isinstance(policy, dict) and policy:
        return {name: opened_agent(each, options) for name, each in policy.items()}
    if not (isinstance(policy, str | os.PathLike) and os.path.isdir(policy)):
        return {None: opened_agent(policy, options)}
    names = RunFolder(policy).saved_policies() or [SHARED]  # whose loading says what is missing
    return {name: opened_agent(policy, options, name) for name in names}


def _await_episodes(
    service: Service[EvaluationBatcher], episodes: int, stopper: Stopper, quiet: bool
) -> None:
    next_line = time.monotonic() + SECONDS_PER_LINE
    while missing := awaited(service, episodes):
        if stopper.reason:
            raise Interrupted(f"Stopped by {stopper.reason.value}, while waiting for {missing}.")
        if time.monotonic() > next_line and not quiet:
            next_line = time.monotonic() + SECONDS_PER_LINE
            print(f"Waiting for {missing}", file=sys.stderr, flush=True)
        service.turn()


def _evaluation(batchers: dict[str, EvaluationBatcher], cap: int) -> ServedEvaluation:
    result = evaluation_of(batchers)
    if result.capped:
        log.warning(
            f"{result.capped:,} episodes were counted only up to {cap:,} steps. "
            "--max-episode-steps sets another limit."
        )
    return result

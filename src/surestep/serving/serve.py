"""The public function `serve`, and its mode that acts with saved policies and evaluates them.

Its other mode, which learns from the clients' steps, is in `surestep.serving.training`.
"""

import os
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from surestep.agent import Agent
from surestep.config import merge, pick, setting_names
from surestep.errors import InputError, Interrupted, log
from surestep.evaluation import Evaluation
from surestep.evaluation.policies import opened_agent, opened_agents
from surestep.rollout.evaluation import EPISODE_CAP, Episode
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.policy_config import with_policy_settings
from surestep.serving.protocol import SpaceCodec
from surestep.serving.service import Service
from surestep.serving.training import ServedTrainer
from surestep.settings.algorithms import Algorithm
from surestep.settings.limits import limits_of
from surestep.settings.run import EvalSettings, Operation
from surestep.settings.serving import SERVED_DEFAULTS, Acting, Serving
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from surestep.training.train import MakeTrainer, print_settings, start_run
from surestep.training.trainer import Callback, RunOptions
from surestep.util.machine import one_thread
from surestep.util.seeds import Purpose, rng_for
from surestep.util.stopping import SIGNALS, Stopper

SECONDS_PER_PROGRESS_LINE = 15.0
_AGENT_SETTINGS = ("seed", "device", "network", "algo")
_SIMULATOR_SETTINGS = ("max_time", "step_timeout", "on_env_error", "max_env_restarts")


def serve(
    algo: Algorithm | type[Algorithm] | str | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    episodes: int | None = None,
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
    """Learn from simulators that own their loop, or with `policy` only act for them.

    Args:
        algo: The algorithm, as for `train`. The default is TRPO.
        steps: The run's total of steps, of all agents together. The default is "1M".
        seed: The source of the learner's randomness, and of each launched simulator's seed.
        out: The run folder. Without it, nothing is written.
        episodes: With `policy`, the number of episodes to evaluate.
        launch: A command that starts one simulator, as text or as a list of words. Without it,
            the server waits for simulators that are started elsewhere.
        copies: The number of simulators to launch. The default is 1.
        listen: HOST:PORT, a port, or unix:PATH. The default is 127.0.0.1:7433, or with `launch`
            an address that only the launched simulators can use.
        token: The secret that clients must give. The default is the content of `token_file`, or
            else the variable SURESTEP_TOKEN.
        policy: What to act with in place of learning: an agent, a dict of agents by policy name,
            a run folder or an agent file.
        callback: A function that is called after each update, as for `train`.
        resume: Whether to continue the run if `out` already holds it.
        dry_run: Whether to print the resolved settings, and serve nothing.
        quiet: Whether to hide the progress.
        **settings: Any other flag of `surestep serve`, as a keyword.

    Returns:
        The trained agent, or a dict of agents by name if clients named their policies. With
        `policy` it returns None, or an evaluation if `episodes` is given too.
    """
    named = {"launch": launch, "copies": copies, "listen": listen, "token": token, "algo": algo}
    given = merge(named, {"steps": steps, "seed": seed, "out": out, "episodes": episodes}, settings)
    if policy is None:
        if dry_run:
            return print_settings(*for_learning(given))
        options = RunOptions(callback=callback, quiet=quiet)
        return start_run(*for_learning(given), options, resume).for_the_caller()
    others = {"callback": callback, "resume": resume or None, "dry_run": dry_run or None}
    return act_for_clients(merge(given, others, {"policy": policy}), quiet)


def for_learning(given: dict[str, Any]) -> tuple[MakeTrainer, dict[str, Any]]:
    """Return a served run's trainer and settings. Refuses those that need a saved policy."""
    if name := min(given.keys() & {"episodes", "stochastic", "json"}, default=None):
        raise InputError(f"{name} needs a saved policy: serve --policy RUN.")
    values = {**with_policy_settings(given), "serve": True}
    return partial(ServedTrainer, token=values.pop("token", None)), values


@dataclass(frozen=True)
class ServedEvaluation(Evaluation):
    """The evaluation of all the policies together, on episodes that clients played.

    Attributes:
        reports: The values that clients reported under each name, in the order of the episodes.
        policies: The separate evaluation of each named policy.
    """

    reports: dict[str, list[float]] = field(default_factory=dict)
    policies: dict[str, "ServedEvaluation"] = field(default_factory=dict)


@dataclass
class _EpisodeStatistics:
    """The return and length of an episode so far, and what its client reported by its end."""

    reward: float = 0.0
    length: int = 0
    is_done: bool = False
    is_capped: bool = False
    reports: dict[str, float] = field(default_factory=dict)


class EvaluationBatcher(InferenceBatcher):
    """A batcher that keeps the statistics of the first `episodes` episodes to begin.

    Counting the first episodes to end would favour short ones. Only the first `max_steps` steps of
    an episode count.
    """

    def __init__(
        self, agent: Agent, rng: np.random.Generator | None, episodes: int, max_steps: int
    ) -> None:
        super().__init__(agent, rng)
        self._episodes, self._max_steps, self.finished = episodes, max_steps, 0
        self.counted: dict[EpisodeSlot, _EpisodeStatistics] = {}
        self.has_acted = self.has_begun = False

    def answer(self) -> None:
        self.has_acted |= bool(self.waiting)
        super().answer()

    def begin(self, slot: EpisodeSlot) -> None:
        self.has_begun = True
        if len(self.counted) < self._episodes:
            self.counted[slot] = _EpisodeStatistics()

    def record(
        self,
        slot: EpisodeSlot,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if (episode := self.counted.get(slot)) and not episode.is_done:
            episode.reward, episode.length = episode.reward + reward, episode.length + 1
            episode.is_capped = episode.length == self._max_steps and not (terminated or truncated)
            episode.is_done = terminated or truncated or episode.is_capped
            for key in limits_of(self.agent.algorithm).keys() & slot.reports.keys():
                episode.reports[key] = episode.reports.get(key, 0.0) + slot.reports.pop(key)
            if terminated or truncated:
                episode.reports |= slot.reports
            self.finished += episode.is_done

    def abandon(self, slot: EpisodeSlot) -> None:
        """Drop an unfinished episode, so that the next one to begin takes its place."""
        super().abandon(slot)
        if slot in self.counted and not self.counted[slot].is_done:
            del self.counted[slot]


def act_for_clients(given: dict[str, Any], quiet: bool) -> ServedEvaluation | None:
    """Answer clients with saved policies, and return their evaluation if `episodes` is given.

    It serves until those episodes are played, the launched simulators have all ended, or a stop is
    requested.
    """
    known = {
        *setting_names(Serving, Acting),
        *_AGENT_SETTINGS,
        *_SIMULATOR_SETTINGS,
        "out",
        "token",
    }
    if name := min(given.keys() - (known - {"policy_config"}), default=None):
        raise InputError(f"With a policy, serve only acts for its clients, and takes no {name}.")
    acting, serving = pick(Acting, given), pick(Serving, given)
    operation = pick(Operation, SERVED_DEFAULTS | given)
    options = pick(EvalSettings, {name: given[name] for name in _AGENT_SETTINGS if name in given})
    agents, episodes = _load_agents(acting.policy, options), acting.episodes or 0
    rng = rng_for(options.seed, Purpose.EVALUATION) if acting.stochastic else None
    max_steps = acting.max_episode_steps or EPISODE_CAP

    def new_batcher(policy: str, _: SpaceCodec) -> EvaluationBatcher:
        agent = agents.get(policy, agents.get(None))
        if agent is None:
            held = ", ".join(name or "the shared one" for name in agents)
            raise InputError(f"The run has no such policy, only {held}.")
        return EvaluationBatcher(agent, rng, episodes, max_steps)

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
            return _evaluation_of(_evaluated(service), max_steps)
        while not (stopper.reason or (service.launcher and service.launcher.is_finished)):
            service.poll()
    if stopper.reason and stopper.reason in SIGNALS:
        raise Interrupted(f"Stopped by {stopper.reason.value}.")
    return None


def _load_agents(policy: Any, options: EvalSettings) -> dict[str | None, Agent]:
    """Return the agents by policy name. A single agent or file, under None, serves any name."""
    is_folder = isinstance(policy, str | os.PathLike) and os.path.isdir(policy)
    if is_folder or (isinstance(policy, dict) and policy):
        return dict(opened_agents(policy, options).items())
    return {None: opened_agent(policy, options)}


def _await_episodes(
    service: Service[EvaluationBatcher], episodes: int, stopper: Stopper, quiet: bool
) -> None:
    """Serve until every policy has finished its episodes. A stop raises Interrupted."""
    next_line = time.monotonic() + SECONDS_PER_PROGRESS_LINE
    while missing := _still_awaited(service, episodes):
        if stopper.reason:
            raise Interrupted(f"Stopped by {stopper.reason.value}, while waiting for {missing}.")
        if time.monotonic() > next_line and not quiet:
            next_line = time.monotonic() + SECONDS_PER_PROGRESS_LINE
            print(f"Waiting for {missing}", file=sys.stderr, flush=True)
        service.poll()


def _evaluated(service: Service[EvaluationBatcher]) -> dict[str, EvaluationBatcher]:
    """Return the batchers, without those that only answer agents that are not learned from."""
    return {name: x for name, x in service.batchers.items() if x.has_begun or not x.has_acted}


def _still_awaited(service: Service[EvaluationBatcher], episodes: int) -> str:
    """Describe what the evaluation still waits for, or return "" if it is complete."""
    for name, batcher in _evaluated(service).items():
        if batcher.finished < episodes:
            return f"{episodes - batcher.finished:,} more episodes of {name or 'the shared policy'}"
    if late := service.launcher and service.launcher.yet_to_step():  # it may declare a new policy
        return f"the first step of simulator {late[0]}"
    return "" if _evaluated(service) else "a client"


def _evaluation_of(batchers: dict[str, EvaluationBatcher], max_steps: int) -> ServedEvaluation:
    """Return the evaluation of all policies, with a warning if episodes were cut at `max_steps`."""
    named = {
        name: _pool([batchers[name]], {}) for name in sorted(batchers) if name != SHARED_POLICY
    }
    result = _pool(list(batchers.values()), named)
    if result.capped:
        log.warning(
            f"{result.capped:,} episodes were counted only up to {max_steps:,} steps. "
            "--max-episode-steps sets another limit."
        )
    return result


def _pool(
    batchers: list[EvaluationBatcher], policies: dict[str, ServedEvaluation]
) -> ServedEvaluation:
    """Return one evaluation of the episodes of all these batchers."""
    episodes: list[Episode] = []
    reports: dict[str, list[float]] = {}
    for batcher in batchers:
        for episode in batcher.counted.values():
            outcome = episode.reward, episode.length, episode.is_capped
            episodes.append(Episode(len(episodes), *outcome, None))
            for name, value in episode.reports.items():
                reports.setdefault(name, []).append(value)
    first, *others = (limits_of(batcher.agent.algorithm) for batcher in batchers)
    limits = {x: y for x, y in first.items() if all(each.get(x) == y for each in others)}
    result = replace(Evaluation.of(episodes), limits={x: limits[x] for x in limits if x in reports})
    return ServedEvaluation(**vars(result), reports=reports, policies=policies)

"""The rules. Each gives its evidence and its advice, or None if it sees nothing wrong.

A solved task also has a certain policy, small steps and nothing left for the critic to explain.
So most rules keep quiet once the return has risen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from surestep.diagnostics.history import LEAST_ROWS, History, Trend, training_measure_for
from surestep.storage.run_folder import SHARED
from surestep.util.formatting import figure

MOST_RECENT_ROWS = 100
Verdict = tuple[str, str] | None

_AFTER_REJECTION = {
    "no_gradient": "Check that the reward depends on the action; or try --entropy-bonus 0.01.",
    "no_curvature": "Raise --damping.",
    "kl_too_large": "Raise --damping or --max-backtracks.",
    "no_improvement": "Lower --accept-ratio or --max-kl.",
    "not_finite": "Check the scale of the observations, and keep --normalize-observations on.",
}


@dataclass(frozen=True)
class Diagnosis:
    name: str
    evidence: str
    advice: str
    policy: str = SHARED

    @property
    def title(self) -> str:
        return RULES[self.name][0]

    def __str__(self) -> str:
        whose = f" (policy {self.policy})" if self.policy else ""
        return f"{self.title}{whose}. {self.evidence} {self.advice}"


def diagnose(history: History) -> list[Diagnosis]:
    """Causes come before their symptoms."""
    view = _View(history)
    verdicts = {name: rule(view) for name, (_, rule) in RULES.items() if history}
    return [Diagnosis(name, *each, history.policy) for name, each in verdicts.items() if each]


class _View:
    """What several rules ask of a history."""

    def __init__(self, history: History) -> None:
        self.history, self.steps, self.setting = history, history.steps, history.setting
        self.rows = min(max(LEAST_ROWS // 2, len(history) // 5), MOST_RECENT_ROWS)
        self.is_replay = history.has("beta")
        self.step_flag = "--max-kl" if history.has("max_kl") else "--learning-rate"
        # Of the run's total. If that is unknown, this may be all of it.
        self.done = self.steps / total if (total := history.setting("steps")) > 0 else 1.0

    def recent(self, key: str) -> float:
        """The median of the last rows; NaN, which passes no threshold, while they are too few."""
        values = self.history[key][-self.rows :]
        values = values[np.isfinite(values)]
        return float(np.median(values)) if len(values) >= LEAST_ROWS // 2 else math.nan

    @cached_property
    def trend(self) -> Trend | None:
        key = training_measure_for([self.history])
        return None if self._level_has_risen else Trend.of(self.history, key)

    @property
    def _level_has_risen(self) -> bool:
        """Returns then cannot be compared."""
        return bool(self.history["level"][-1] > self.history["level"][0])

    @cached_property
    def shows_gain(self) -> bool:
        """Where episodes differ widely in length, the reward per step shows one sooner."""
        trends = self.trend, Trend.of(self.history, "reward_per_step")
        return self._level_has_risen or any(each and each.has_risen for each in trends)

    @cached_property
    def shows_no_gain(self) -> bool:
        return self.trend is not None and not self.shows_gain

    @property
    def has_had_time(self) -> bool:
        return len(self.history) >= 2 * LEAST_ROWS and (self.done >= 0.5 or self.steps >= 300_000)


def _constant_rewards(view: _View) -> Verdict:
    rewards, returns = view.history["reward_per_step"], view.history["episode_return"]
    returns = returns[~np.isnan(returns)]
    if len(rewards) < LEAST_ROWS // 2 or not _is_constant(rewards):
        return None
    # A reward of 1 for staying alive is constant too: there, the returns differ.
    if rewards[0] and len(returns) and not (len(returns) > 2 and _is_constant(returns)):
        return None
    each = f", and every mean return {figure(returns[0])}" if len(returns) else ""
    explore = "--initial-std" if view.history.has("action_std") else "--envs"
    return (
        f"In {view.steps:,} steps, every row's reward per step was {figure(rewards[0])}{each}.",
        "No action looks better than another. If the reward is sparse, shape it with a --wrapper, "
        f"or raise {explore} or --max-episode-steps to reach it.",
    )


def _endless_episodes(view: _View) -> Verdict:
    history, ended = view.history, view.history["episodes"]
    if math.isnan(ended[-1]) or view.setting("max_episode_steps") > 0:
        return None
    last_end = history["steps"][np.argmax(ended == ended[-1])] if ended[-1] else 0
    waited, patience = (view.steps - last_end) / history.copies, 5000.0
    if ended[-1]:
        patience = max(patience, 3 * np.nanmax(history["episode_length"], initial=0))
    elif view.done > 0.99:
        patience = 1100  # past the usual limit of 1,000
    if waited < patience:
        return None
    stale = f" The last return is from step {last_end:,.0f}." if ended[-1] else ""
    return (
        f"Each environment has taken about {waited:,.0f} steps without an end.{stale}",
        "If the task has episodes, set --max-episode-steps, so that it is learned from its start "
        "more than once. If it is endless, judge it by reward_per_step.",
    )


def _rejected_steps(view: _View) -> Verdict:
    accepted, reason = view.history["accepted"][-view.rows :], view.history.last_rejection
    rejected = int((accepted == 0).sum())
    if rejected < max(0.8 * len(accepted), LEAST_ROWS // 2):
        return None
    if reason == "no_gradient" and view.shows_gain:
        return None
    known = reason if isinstance(reason, str) and reason in _AFTER_REJECTION else None
    why = f", the latest for {known}" if known else ""
    return (
        f"{rejected} of the last {len(accepted)} steps were rejected{why}.",
        _AFTER_REJECTION[known or "no_improvement"],
    )


def _kl_near_zero(view: _View) -> Verdict:
    kl = view.recent("kl")
    if view.recent("accepted") < 1:
        return None
    limit = view.recent("max_kl")
    if kl < 0.02 * limit and (view.done < 0.5 or view.shows_no_gain):
        shrunk = view.recent("backtracks") > 1
        return (
            f"Recent steps had a KL of {kl:.2g}, against a limit of {limit:.2g}.",
            "The search shrinks them: raise --fisher-fraction or --batch-size."
            if shrunk
            else "Lower --damping, which outweighs the Fisher matrix.",
        )
    if kl < 1e-5 and not view.shows_gain:
        return f"The policy hardly moves: its recent KL is {kl:.2g}.", f"Raise {view.step_flag}."
    return None


def _collapsed_exploration(view: _View) -> Verdict:
    std, certainty = view.recent("action_std"), view.recent("certainty")
    if view.shows_gain:
        return None
    bonus = "" if view.is_replay else ", or try --entropy-bonus 0.01"
    if std < 0.03:
        return (
            f"The std of actions is {std:.2g} of their half-range, and the return shows no gain.",
            f"Raise --initial-std, or lower {view.step_flag}{bonus}.",
        )
    if certainty > 0.99 and (view.trend or view.history["certainty"][0] > 0.99):
        return (
            f"The likeliest option has probability {certainty:.4f}, and the return shows no gain.",
            f"Lower {view.step_flag}{bonus}.",
        )
    return None


def _clipped_actions(view: _View) -> Verdict:
    if not (share := view.recent("at_bounds")) > 0.9:
        return None
    is_noise = view.recent("action_std") > 2
    if not is_noise and view.shows_gain:
        return None
    other = "" if view.is_replay else ", or try --distribution beta"
    return (
        f"{share:.0%} of recent action values were at a bound, where samples differ in vain.",
        f"Lower --initial-std{other}." if is_noise else f"Check the action space's bounds{other}.",
    )


def _blind_critic(view: _View) -> Verdict:
    explained = view.recent("explained_variance")
    if not (explained < 0.05 and view.shows_no_gain and view.has_had_time):
        return None
    return (
        f"Its explained variance is {explained:.2f}, and the return has not risen.",
        "Raise --critic-epochs or --learning-rate. If the observation lacks what decides the "
        "reward, try --see-previous or --memory gru.",
    )


def _low_beta(view: _View) -> Verdict:
    beta = view.recent("beta")
    if not (beta < 0.03 and view.recent("far_fraction") >= view.setting("far_tolerance")):
        return None
    return (
        f"It is {beta:.2g}, so nearly all of each step only pulls the policy back to the memory.",
        "Lower --learning-rate or --updates-per-step, or raise --ratio-clip.",
    )


def _far_fraction(view: _View) -> Verdict:
    far, target = view.recent("far_fraction"), view.setting("far_tolerance")
    if math.isnan(view.recent("c_max")):  # ReF-ER is off
        return None
    evidence = f"{far:.1%} of the memory is far, against a target of {target:.0%}."
    if far > max(1.5 * target, target + 0.05):
        return evidence, "Lower --learning-rate, or raise --ratio-clip."
    if far < 0.05 * target and view.shows_no_gain and view.has_had_time:
        return f"{evidence} The return has not risen.", "Raise --learning-rate."
    return None


def _collapsed_return(view: _View) -> Verdict:
    if not ((trend := view.trend) and trend.has_collapsed):
        return None
    return (
        f"The {trend.name} fell from {figure(trend.best)}, at step {trend.best_at:,}, to "
        f"{figure(trend.last)}.",
        f"Lower {view.step_flag}, or raise --batch-size. --eval-every keeps the best agent.",
    )


def _stuck_return(view: _View) -> Verdict:
    trend = view.trend
    if not (trend and view.shows_no_gain and view.has_had_time) or trend.has_collapsed:
        return None
    gamma, length = view.setting("gamma"), view.recent("episode_length")
    advice = "Try more --steps, or a --gamma that suits how late the reward comes."
    if gamma < 1 and 4 * length < 1 / (1 - gamma):
        advice = (
            f"Episodes last {length:,.0f} steps, and gamma looks {1 / (1 - gamma):,.0f} ahead: "
            f"try --gamma {max(1 - 2 / length, 0.5):.3g}."
        )
    return (
        f"The {trend.name} began at {figure(trend.first)}, and is {figure(trend.last)} after "
        f"{view.steps:,} steps: no gain beyond its noise.",
        f"{advice} A sweep with --tune searches for better settings.",
    )


def _slow_simulator(view: _View) -> Verdict:
    history = view.history
    spent, total = history.spent.get("collecting", 0.0), sum(history.spent.values())
    least = 3.0 if len(history) > 2 else 30.0
    if spent < least:
        return None
    # The median, since a process's first row holds its start. That counts as collecting.
    seconds, steps = (np.diff(history[key], prepend=0) for key in ("seconds", "steps"))
    if not (pace := np.median(seconds / np.fmax(steps, 1))) > 5e-4:
        return None
    starts = max(total - pace * steps.sum(), 0.0)
    spent, total = spent - starts, total - starts
    if spent < max(0.9 * total, least):
        return None
    more = "Raise --workers and --envs, or use --ray"
    more = "Raise --copies" if history.settings.get("serve") else more
    fewer = "raise --updates-per-step" if view.is_replay else "try --algo vracer"
    return (
        f"Collecting takes {spent / total:.0%} of the time, and a step {1000 * pace:.3g} ms.",
        f"{more}. To need fewer steps, {fewer}.",
    )


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.allclose(values, values[0], rtol=1e-9, atol=0))


RULES: dict[str, tuple[str, Callable[[_View], Verdict]]] = {
    "constant_rewards": ("Rewards are constant", _constant_rewards),
    "endless_episodes": ("Episodes do not end", _endless_episodes),
    "rejected_steps": ("Steps are always rejected", _rejected_steps),
    "kl_near_zero": ("The KL is near 0", _kl_near_zero),
    "collapsed_exploration": ("The std or entropy has collapsed", _collapsed_exploration),
    "clipped_actions": ("Actions are always clipped", _clipped_actions),
    "blind_critic": ("The critic explains nothing", _blind_critic),
    "low_beta": ("Beta is pinned low", _low_beta),
    "far_fraction": ("The far fraction is off target", _far_fraction),
    "collapsed_return": ("The return has collapsed", _collapsed_return),
    "stuck_return": ("The return is stuck", _stuck_return),
    "slow_simulator": ("The simulator is the bottleneck", _slow_simulator),
}

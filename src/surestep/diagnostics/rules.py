"""The diagnostic rules, which read a run's metrics and say what keeps it from learning.

A rule is a function that returns its evidence and its advice, or None if it sees nothing wrong.
`RULES`, at the end, lists them. A solved task looks like several faults: it has a certain policy,
small steps and nothing left for the critic to explain. So most rules keep quiet once the return has
risen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from surestep.diagnostics.advice import Advice
from surestep.diagnostics.history import LEAST_ROWS, History, Trend, training_measure_for
from surestep.settings.limits import COST, overshoot
from surestep.storage.run_folder import SHARED_POLICY
from surestep.util.formatting import as_text, figure

MOST_RECENT_ROWS = 100
ENDLESS_STEPS = 5000.0  # of each environment, after which a task without an end counts as endless
SMALL_BUDGET = 200_000  # steps, which a replay learner gets through in some tens of minutes
Verdict = tuple[str, str] | None  # the evidence and the advice, or None if nothing is wrong

_ADVICE_BY_REJECTION = {
    "no_gradient": "Check that the reward depends on the action; or try --entropy-bonus 0.01.",
    "no_curvature": "Raise --damping.",
    "kl_too_large": "Raise --damping or --max-backtracks.",
    "no_improvement": "Lower --accept-ratio or --max-kl.",
    "cost_rose": "Raise --max-backtracks.",
    "not_finite": "Check the scale of the observations, and keep --normalize-observations on.",
}


@dataclass(frozen=True)
class Diagnosis:
    """A fault that a rule found in a run.

    Attributes:
        name: The rule's name, such as "stuck_return".
        evidence: What the metrics show, with its figures.
        advice: What to try, with the flags to change.
        policy: The policy's name in a served run that has several, and otherwise empty.
    """

    name: str
    evidence: str
    advice: str
    policy: str = SHARED_POLICY

    @property
    def title(self) -> str:
        """The fault in a few words."""
        return RULES[self.name][0]

    def __str__(self) -> str:
        whose = f" (policy {self.policy})" if self.policy else ""
        return f"{self.title}{whose}. {self.evidence} {self.advice}"


def diagnose(history: History) -> list[Diagnosis]:
    """Apply every rule to one policy's history. Causes are listed before their symptoms."""
    run = _RunSummary(history)
    verdicts = {name: rule(run) for name, (_, rule) in RULES.items() if len(history)}
    return [Diagnosis(name, *found, history.policy) for name, found in verdicts.items() if found]


class _RunSummary:
    """A history, and the quantities that several rules derive from it."""

    def __init__(self, history: History) -> None:
        self.history, self.steps, self.setting = history, history.steps, history.setting
        self.recent_rows = min(max(LEAST_ROWS // 2, len(history) // 5), MOST_RECENT_ROWS)
        self.is_off_policy = history.has("gradient_steps")
        self.is_soft, self.advise = history.has("temperature"), Advice(history.settings)
        rate_flag = "--policy-learning-rate" if self.is_soft else "--learning-rate"
        self.step_flag = "--max-kl" if history.has("max_kl") else rate_flag
        # The fraction of the run that is done. If the total is unknown, the run may be complete.
        self.progress = self.steps / total if (total := history.setting("steps")) > 0 else 1.0

    def recent(self, key: str) -> float:
        """Return a metric's median over the recent rows.

        While there are too few rows, the result is NaN, which passes no threshold.
        """
        values = self.history[key][-self.recent_rows :]
        values = values[np.isfinite(values)]
        return float(np.median(values)) if len(values) >= LEAST_ROWS // 2 else math.nan

    @cached_property
    def trend(self) -> Trend | None:
        """The trend of the return, or None if rows are too few or cannot be compared."""
        key = training_measure_for([self.history])
        return (
            None if self._level_has_risen or self.pays_for_a_limit else Trend.of(self.history, key)
        )

    @property
    def pays_for_a_limit(self) -> bool:
        """Whether a limit has been broken, so that the return may fall for a good reason."""
        return any((self.history[COST + key] > x).any() for key, x in self.history.limits.items())

    @property
    def _level_has_risen(self) -> bool:
        """Whether a curriculum has advanced, in which case returns cannot be compared."""
        return bool(self.history["level"][-1] > self.history["level"][0])

    @cached_property
    def shows_gain(self) -> bool:
        """Whether the run has improved in its level, its return or its reward per step.

        Where episodes differ widely in length, the reward per step shows a gain sooner.
        """
        trends = self.trend, Trend.of(self.history, "reward_per_step")
        return self._level_has_risen or any(trend and trend.has_risen for trend in trends)

    @cached_property
    def shows_no_gain(self) -> bool:
        """Whether there are rows enough to tell, and they show no gain."""
        return self.trend is not None and not self.shows_gain

    @property
    def has_had_time(self) -> bool:
        """Whether the run has been long enough for a gain to be expected."""
        return len(self.history) >= 2 * LEAST_ROWS and (
            self.progress >= 0.5 or self.steps >= 300_000
        )

    @property
    def small_budget_advice(self) -> str:
        """Name the learner that needs fewer steps, if this run has few and could use it."""
        has_memory = self.history.settings.get("memory", "none") != "none"
        if self.is_soft or has_memory or not self.setting("steps") <= SMALL_BUDGET:
            return ""
        return "For so few steps, try --algo soft-trpo. "


def _constant_rewards(run: _RunSummary) -> Verdict:
    """Detect rewards that never vary, so that no action looks better than another."""
    rewards, returns = run.history["reward_per_step"], run.history["episode_return"]
    returns = returns[~np.isnan(returns)]
    if len(rewards) < LEAST_ROWS // 2 or not _is_constant(rewards):
        return None
    # A reward of 1 for staying alive is constant too, but is no fault: the returns differ.
    if rewards[0] and len(returns) and not (len(returns) > 2 and _is_constant(returns)):
        return None
    also = f", and every mean return {figure(returns[0])}" if len(returns) else ""
    explore = "--initial-std" if run.history.has("action_std") else "--envs"
    by = " with --wrapper" if run.advise.takes("wrappers") else ""
    reach = run.advise(f"to reach it, raise {explore}", "raise --max-episode-steps")
    return (
        f"In {run.steps:,} steps, every row's reward per step was {figure(rewards[0])}{also}.",
        f"No action looks better than another. If the reward is sparse, shape it{by}. "
        f"{reach}".strip(),
    )


def _rare_reward(run: _RunSummary) -> Verdict:
    """Detect a reward that few steps earn, and that is not being earned more often."""
    shares = run.history["rewarded_share"]
    if len(shares) < LEAST_ROWS // 2 or run.progress < 0.5 or run.shows_gain:
        return None
    earlier, later = (float(half.mean()) for half in np.array_split(shares, 2))
    if not (earlier + later > 0 and later <= min(0.05, 2 * earlier)):
        return None
    tops, best = run.history["top_reward"], shares.argmax()
    if shares[best] > 0.05 and tops[-1] >= tops[best]:
        return None  # what was once more than the usual reward has become the usual one
    return (
        f"Only {later:.2%} of the later steps earned more than the usual reward.",
        f"{run.small_budget_advice}Shape the reward, so that getting nearer pays. "
        + run.advise("start from a controller with --demonstrations"),
    )


def _endless_episodes(run: _RunSummary) -> Verdict:
    """Detect environments that have gone unusually long without ending an episode."""
    history, ended = run.history, run.history["episodes"]
    if math.isnan(ended[-1]) or run.setting("max_episode_steps") > 0:
        return None
    last_end = history["steps"][np.argmax(ended == ended[-1])] if ended[-1] else 0
    waited, patience = (run.steps - last_end) / history.env_count, ENDLESS_STEPS
    if ended[-1]:
        patience = max(patience, 3 * np.nanmax(history["episode_length"], initial=0))
    elif run.progress > 0.99:
        patience = 1100  # just past the usual episode limit of 1,000 steps
    if waited < patience:
        return None
    stale = f" The last return is from step {last_end:,.0f}." if ended[-1] else ""
    who = "agent" if history.has("parallel_episodes") else "environment"
    how = "set --max-episode-steps" if run.advise.takes("max_episode_steps") else "limit their time"
    return (
        f"Each {who} has taken about {waited:,.0f} steps without an end.{stale}",
        f"If the task has episodes, {how}, so that it is learned from its start more than once. "
        "If it is endless, judge it by reward_per_step.",
    )


def _unmet_limit(run: _RunSummary) -> Verdict:
    """Detect a cost that has been above its limit in nearly every row, and still is."""
    for key, limit in run.history.limits.items():
        costs, final = run.history[COST + key], run.history.final(COST + key)
        costs = costs[~np.isnan(costs)]
        is_late = len(costs) >= 3 and (run.has_had_time or run.progress > 0.99)
        if is_late and overshoot({key: final}, {key: limit}) and np.mean(costs <= limit) < 0.1:
            return (
                f"The mean sum of {as_text(key)} began at {figure(costs[0])}, and is "
                f"{figure(final)} after {run.steps:,} steps, against a limit of {figure(limit)}.",
                "If the cost is still falling, raise --steps. Otherwise check that some policy can "
                "keep the limit, with the noise of exploration.",
            )
    return None


def _rejected_steps(run: _RunSummary) -> Verdict:
    """Detect a trust-region method that has rejected nearly all of its recent updates."""
    accepted, reason = run.history["accepted"][-run.recent_rows :], run.history.last_rejection
    rejected = int((accepted == 0).sum())
    if rejected < max(0.8 * len(accepted), LEAST_ROWS // 2):
        return None
    if reason == "nothing_to_gain" or (reason == "no_gradient" and run.shows_gain):
        return None
    known = reason if isinstance(reason, str) and reason in _ADVICE_BY_REJECTION else None
    why = f", the latest for {known}" if known else ""
    if run.is_soft:  # a row stands for many steps
        return (
            f"In {rejected} of the last {len(accepted)} rows, every policy step was rejected.",
            "Lower --max-kl, or raise --policy-batch-size.",
        )
    return (
        f"{rejected} of the last {len(accepted)} steps were rejected{why}.",
        _ADVICE_BY_REJECTION[known or "no_improvement"],
    )


def _kl_near_zero(run: _RunSummary) -> Verdict:
    """Detect updates that are accepted but hardly change the policy."""
    kl = run.recent("kl")
    if run.recent("accepted") < 1 or run.history.last_rejection == "nothing_to_gain":
        return None
    limit, is_still = run.recent("max_kl"), kl < 1e-5 and not run.shows_gain
    if kl < 0.02 * limit and (run.progress < 0.5 or run.shows_no_gain or is_still):
        shrunk = run.recent("backtracks") > 1
        sample = "--policy-batch-size" if run.is_soft else "--fisher-fraction or --batch-size"
        return (
            f"Recent steps had a KL of {kl:.2g}, against a limit of {limit:.2g}.",
            f"The search shrinks them: raise {sample}."
            if shrunk
            else "Lower --damping, which outweighs the Fisher matrix.",
        )
    if is_still:
        return f"The policy hardly moves: its recent KL is {kl:.2g}.", f"Raise {run.step_flag}."
    return None


def _collapsed_exploration(run: _RunSummary) -> Verdict:
    """Detect a policy that became nearly deterministic before the return rose."""
    std, certainty = run.recent("action_std"), run.recent("certainty")
    if run.shows_gain:
        return None
    bonus = "" if run.is_off_policy else "try --entropy-bonus 0.01"
    is_clones = (
        run.history.settings.get("demonstrations") and std > run.history["action_std"][0] / 2
    )
    if std < 0.03 and not is_clones:  # a clone begins narrow
        return (
            f"The std of actions is {std:.2g} of their half-range, and the return shows no gain.",
            "Raise --target-entropy."
            if run.is_soft
            else run.advise("raise --initial-std", f"lower {run.step_flag}", bonus),
        )
    if certainty > 0.99 and (run.trend or run.history["certainty"][0] > 0.99):
        return (
            f"The likeliest option has probability {certainty:.4f}, and the return shows no gain.",
            "Raise --entropy-share."
            if run.is_soft
            else run.advise(f"lower {run.step_flag}", bonus),
        )
    return None


def _clipped_actions(run: _RunSummary) -> Verdict:
    """Detect continuous actions that nearly always lie at their bounds."""
    if not (share := run.recent("at_bounds")) > 0.9:
        return None
    is_noise = run.recent("action_std") > 2
    if not is_noise and run.shows_gain:
        return None
    other = "" if run.is_off_policy else "try --distribution beta"
    return (
        f"{share:.0%} of recent action values were at a bound, where samples differ in vain.",
        run.advise("lower --initial-std" if is_noise else "check the action space's bounds", other),
    )


def _blind_critic(run: _RunSummary) -> Verdict:
    """Detect a critic that explains almost none of the variance of its targets."""
    explained = run.recent("explained_variance")
    if not (explained < 0.05 and run.shows_no_gain and run.has_had_time):
        return None
    fit = run.advise("raise --critic-epochs or --learning-rate")
    past = run.advise("add that to it", "try --see-previous", "try --memory gru")
    return (
        f"Its explained variance is {explained:.2f}, and the return has not risen.",
        f"{fit} The observation may lack what decides the reward. {past}".strip(),
    )


def _low_beta(run: _RunSummary) -> Verdict:
    """Detect that ReF-ER's KL penalty has crowded out the learning objective."""
    beta = run.recent("beta")
    if not (beta < 0.03 and run.recent("far_fraction") >= run.setting("far_tolerance")):
        return None
    return (
        f"It is {beta:.2g}, so nearly all of each step only pulls the policy back to the "
        "replay buffer's behaviour.",
        f"Lower {run.step_flag} or --updates-per-step, or raise --ratio-clip.",
    )


def _far_fraction(run: _RunSummary) -> Verdict:
    """Detect a fraction of far samples that is well above or below ReF-ER's target."""
    far, target = run.recent("far_fraction"), run.setting("far_tolerance")
    if math.isnan(run.recent("c_max")):  # ReF-ER is off
        return None
    evidence = f"{far:.1%} of the replay buffer is far, against a target of {target:.0%}."
    if far > max(1.5 * target, target + 0.05):
        return evidence, f"Lower {run.step_flag}, or raise --ratio-clip."
    if far < 0.05 * target and run.shows_no_gain and run.has_had_time:
        return f"{evidence} The return has not risen.", f"Raise {run.step_flag}."
    return None


def _collapsed_return(run: _RunSummary) -> Verdict:
    """Detect a return that has fallen far from its best."""
    if not ((trend := run.trend) and trend.has_collapsed):
        return None
    history = run.history
    if not history.has("episode_return") and (
        run.steps < ENDLESS_STEPS * history.env_count or run.setting("max_episode_steps") > 0
    ):
        return None  # the reward may only follow the course of the first episodes
    keeping = run.advise("keep the best agent by --eval-every")
    return (
        f"The {trend.name} fell from {figure(trend.best)}, at step {trend.best_at:,}, to "
        f"{figure(trend.last)}.",
        f"{run.advise(f'lower {run.step_flag}', 'raise --batch-size')} {keeping}".strip(),
    )


def _stuck_return(run: _RunSummary) -> Verdict:
    """Detect a return that has not risen beyond its noise, although it has had time to."""
    trend = run.trend
    if not (trend and run.shows_no_gain and run.has_had_time) or trend.has_collapsed:
        return None
    gamma = run.recent("gamma") if run.history.has("gamma") else run.setting("gamma")
    length = run.recent("episode_length")
    advice = "Raise --steps, or suit --gamma to how late the reward comes."
    if gamma < 1 and 4 * length < 1 / (1 - gamma):
        advice = (
            f"Episodes last {length:,.0f} steps, and gamma looks {1 / (1 - gamma):,.0f} ahead: "
            f"try --gamma {max(1 - 2 / length, 0.5):.3g}."
        )
    return (
        f"The {trend.name} began at {figure(trend.first)}, and is {figure(trend.last)} after "
        f"{run.steps:,} steps: no gain beyond its noise.",
        run.small_budget_advice
        + f"{advice} {run.advise('search for better settings by a sweep with --tune')}".strip(),
    )


def _near_random(run: _RunSummary) -> Verdict:
    """Detect a return that has come only a little way from random play's.

    The yardstick is an episode that always earns what the best twentieth of the steps does. That
    makes sense only where episodes have one length.
    """
    history, lengths = run.history, run.history["episode_length"]
    returns = history["episode_return"][~np.isnan(lengths)]
    is_late = run.has_had_time or (run.progress > 0.99 and len(history) >= LEAST_ROWS)
    if not (is_late and len(returns) >= 3 and _is_constant(lengths[~np.isnan(lengths)])):
        return None
    whose, floor = "Random play", history.baselines.get("random", {}).get("episode_return")
    if floor is None:
        if history.settings.get("init") or history.settings.get("demonstrations"):
            return None
        whose, floor = "The untrained policy", returns[0]
    last = history.final("episode_return")
    top = float(np.median(history["top_reward"][len(history) // 2 :]) * np.nanmax(lengths))
    is_near = top > floor and last - floor < min(0.2 * (top - floor), abs(floor))
    if not is_near or run.pays_for_a_limit or _stuck_return(run) or _collapsed_return(run):
        return None
    more = run.advise("raise --steps", "search for better settings by a sweep with --tune")
    return (
        f"{whose} got {figure(floor)}, and the return is {figure(last)} after {run.steps:,} steps. "
        f"An episode as good as the best twentieth of the steps would get {figure(top)}.",
        run.small_budget_advice + more,
    )


def _slow_simulator(run: _RunSummary) -> Verdict:
    """Detect a run that spends nearly all of its time on slow environment steps."""
    history = run.history
    spent, total = history.spent.get("collecting", 0.0), sum(history.spent.values())
    least = 3.0 if len(history) > 2 else 30.0
    if spent < least:
        return None
    # A process's first row includes its start-up, which counts as collecting. The median skips it.
    seconds, steps = (np.diff(history[key], prepend=0) for key in ("seconds", "steps"))
    if not (per_step := np.median(seconds / np.fmax(steps, 1))) > 5e-4:
        return None
    startup = max(total - per_step * steps.sum(), 0.0)
    spent, total = spent - startup, total - startup
    if spent < max(0.9 * total, least):
        return None
    more = run.advise("raise --workers and --envs", "use --ray", "raise --copies")
    fewer = "raise --updates-per-step" if run.is_off_policy else "try --algo soft-trpo"
    if run.history.settings.get("memory", "none") != "none" and not run.is_off_policy:
        fewer = "try --algo vracer"
    return (
        f"Collecting takes {spent / total:.0%} of the time, at {figure(1 / per_step)} steps/s.",
        f"{more} To need fewer steps, {fewer}.".strip(),
    )


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.allclose(values, values[0], rtol=1e-9, atol=0))


# Each rule's title and function, by its name. Causes come before their symptoms.
RULES: dict[str, tuple[str, Callable[[_RunSummary], Verdict]]] = {
    "constant_rewards": ("Rewards are constant", _constant_rewards),
    "rare_reward": ("A reward is almost never seen", _rare_reward),
    "endless_episodes": ("Episodes do not end", _endless_episodes),
    "unmet_limit": ("A limit is never met", _unmet_limit),
    "rejected_steps": ("Steps are always rejected", _rejected_steps),
    "kl_near_zero": ("The KL is near 0", _kl_near_zero),
    "collapsed_exploration": ("The std or entropy has collapsed", _collapsed_exploration),
    "clipped_actions": ("Actions are always clipped", _clipped_actions),
    "blind_critic": ("The critic explains nothing", _blind_critic),
    "low_beta": ("Beta is pinned low", _low_beta),
    "far_fraction": ("The far fraction is off target", _far_fraction),
    "collapsed_return": ("The return has collapsed", _collapsed_return),
    "stuck_return": ("The return is stuck", _stuck_return),
    "near_random": ("The return is near random play's", _near_random),
    "slow_simulator": ("The simulator is the bottleneck", _slow_simulator),
}

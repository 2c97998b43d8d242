"""The critic of TRPO, NPG and PPO: it predicts state values V(s), and is fitted to returns.

The critic counts rewards in a unit of its own, and holds the discount that its values assume.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from surestep.algorithms.learner import Metrics, Stateful, UpdateContext, linear_schedule
from surestep.algorithms.on_policy.constant_rewards import NoveltySearch, PerfectBatches
from surestep.algorithms.on_policy.horizon import Horizon
from surestep.algorithms.reward_scaling import ReturnScale, RewardCentering
from surestep.data.batch import Batch
from surestep.errors import InputError
from surestep.maths.arrays import Array, namespace, on_host, precise_beside
from surestep.maths.statistics import explained_variance
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs, Network, Optimizer, StateDict, minibatches
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import Policy
from surestep.nets.spec import NetworkSpec
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.spaces.observations import View
from surestep.util.machine import in_a_thread, one_thread
from surestep.util.seeds import Purpose, rng_for

# The linear critic's ridge weight and unit of time, as parallel-trpo has them.
RIDGE, TIME_UNIT = 2.0, 100.0
MAX_LINEAR_INPUTS = 2048
NORMALIZED_GAIN = 0.1  # a new critic's random values mislead the first updates, so they are small
DEMONSTRATED_STEPS = 2**15  # the most steps of a long recording that the critic is fitted to


class Prediction(NamedTuple):
    """The values of a batch's observations [steps] and of its last observations [segments]."""

    values: Array
    last_values: Array
    inputs: Inputs  # kept for the fit


class Critic(ABC):
    """What the network critic and the linear critic share.

    A critic sees the whole observation, `critic_only` keys included. It reads a recurrent policy's
    state, and keeps none of its own. A cost's critic shares the observation statistics and the
    horizon of the critic that it is `like`.
    """

    normalizer: Normalizer
    horizon: Horizon

    def __init__(
        self, settings: OnPolicyAlgorithm, spaces: Spaces, policy: Policy, like: "Critic | None"
    ) -> None:
        self.settings, self.normalizer = settings, (like or policy).normalizer
        self.own_normalizers = []
        if settings.critic_only and not like:
            self.normalizer = Normalizer(View(spaces.observations), settings)
            self.own_normalizers.append(self.normalizer)
        self.reward_scale = ReturnScale(settings.normalize_rewards)
        self.horizon = like.horizon if like else Horizon(settings, spaces)
        self.centering = RewardCentering() if settings.center_rewards else None
        self.search = NoveltySearch(spaces) if settings.seek_novelty else None
        self.perfect_batches = PerfectBatches() if settings.hold_when_solved else None

    @property
    def gamma(self) -> float:
        """The discount factor: the setting's, unless `fit_horizon` has lowered it."""
        return self.horizon.gamma

    @property
    def gae_lambda(self) -> float:
        return self.horizon.gae_lambda

    def take_in(self, batch: Batch, is_first: bool) -> None:
        """Add a new batch to the std of the returns so far.

        The run's first batch also settles the horizon, which that std depends on, and serves for
        any `critic_warmup`.
        """
        if self.settings.fit_horizon and is_first:
            self.horizon.fit(batch)
        self.reward_scale.update(self._clipped(batch), self.gamma)
        if is_first and self.settings.critic_warmup:
            self.warm_up(self.in_own_unit(batch))

    def in_own_unit(self, batch: Batch) -> Batch:
        """Return the batch with its rewards clipped, and divided by the std of the returns."""
        return replace(batch, rewards=self._clipped(batch).rewards / self.reward_scale.scale)

    def _clipped(self, batch: Batch) -> Batch:
        clip = self.settings.reward_clip
        return replace(batch, rewards=batch.rewards.clip(-clip, clip)) if clip else batch

    def take_in_demonstrations(self, batch: Batch) -> None:
        """Treat a teacher's episodes as a first batch, which fits the critic to them."""
        self.take_in(batch[:DEMONSTRATED_STEPS], is_first=True)

    def warm_up(self, batch: Batch) -> None:
        """Fit again and again to a batch of scaled rewards, as values spread back through it."""
        for number in range(self.settings.critic_warmup or 0):
            prediction = self.predict(batch)
            paid = self.centered(batch, prediction)
            advantages = paid.advantages(*prediction[:2], self.gamma, self.gae_lambda)
            targets = self.value_targets(paid, prediction, advantages)
            self.start_fit(prediction.inputs, targets, number, UpdateContext())()

    def predict(self, batch: Batch) -> Prediction:
        """Return V(s) of a batch's observations, and of those that follow its segments."""
        inputs = self.inputs(batch.observations, batch.states, batch.times)
        last_times = batch.times[batch.last_rows] + 1
        last_inputs = self.inputs(batch.last_observations, batch.last_states, last_times)
        values, last_values = (
            precise_beside(batch.actions, self.values(each)) for each in (inputs, last_inputs)
        )
        return Prediction(values, last_values, inputs)

    def centered(self, steps: Batch, prediction: Prediction, traces: Array = None) -> Batch:
        """Return the steps with the rewards that the predictions are of, under `center_rewards`."""
        if not self.centering:
            return steps
        if self.centering.follows(steps):
            td_errors = on_host(steps.advantages(*prediction[:2], self.gamma, 0.0))
            weights = np.ones(len(steps)) if traces is None else traces
            self.centering.fit(steps, td_errors, self.gamma, weights)
        return self.centering.centered(steps, self.gamma)

    def value_targets(
        self, batch: Batch, prediction: Prediction, advantages: Array, traces: Array = None
    ) -> Array:
        """Return V + A [steps], where `value_target` chooses the lambda of A.

        With `traces`, as in `Batch.advantages`, that is V-trace's V + trace * A.
        """
        if self.settings.value_target != "lambda":
            other = 1.0 if self.settings.value_target == "monte_carlo" else 0.0
            advantages = batch.advantages(*prediction[:2], self.gamma, other, traces)
        return prediction.values + (advantages if traces is None else traces * advantages)

    def for_the_policy(
        self, steps: Batch, advantages: Array, updates: int, progress: float
    ) -> Array:
        """Return the advantages, or those of `seek_novelty` while no reward has said anything."""
        if self.search and self.search.goes_on(steps, updates, progress):
            return self.search.advantages(steps)
        return advantages

    def finds_solved(self, batch: Batch) -> bool:
        """Return whether `hold_when_solved` spares the policy a step on this unscaled batch."""
        return bool(self.perfect_batches and self.perfect_batches.show_solved(batch))

    def unscaled_values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return V(s) in the environment's own reward units."""
        inputs = self.inputs(observations, states, np.zeros(len(states)))
        offset = self.centering.offset if self.centering else 0.0
        return (on_host(self.values(inputs)) + offset) * self.reward_scale.scale

    def metrics(self, values: Array, targets: Array) -> Metrics:
        horizon = {"gamma": self.gamma} if self.settings.fit_horizon else {}
        explained = explained_variance(values, targets)
        return {**horizon, "explained_variance": explained, "batch_size": len(targets)}

    def stateful_modules(self) -> dict[str, Stateful]:
        modules: dict[str, Stateful] = {"reward_scale": self.reward_scale}
        if self.own_normalizers:
            modules["critic_normalizer"] = self.normalizer
        if self.settings.fit_horizon:
            modules["horizon"] = self.horizon
        if self.centering:
            modules["centering"] = self.centering
        if self.search:
            modules["search"] = self.search
        if self.perfect_batches:
            modules["perfect_batches"] = self.perfect_batches
        return modules

    @abstractmethod
    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        """Return the critic's features. `times` counts each step's predecessors in its episode."""

    @abstractmethod
    def values(self, inputs: Inputs) -> Array:
        """Return V(s) [steps] in the critic's unit of reward, less any offset of `centering`."""

    @abstractmethod
    def start_fit(
        self, inputs: Inputs, targets: np.ndarray, update: int, context: UpdateContext
    ) -> Callable[[], None]:
        """Start to fit the values to the targets. Returns what waits for the fit, and adopts it.

        `update` counts the updates so far, and names the minibatches' random numbers.
        """


class NetworkCritic(Critic):
    """A network, fitted to the mean squared error by Adam or by L-BFGS."""

    def __init__(
        self,
        settings: OnPolicyAlgorithm,
        spaces: Spaces,
        policy: Policy,
        factory: NetworkFactory,
        like: Critic | None,
    ) -> None:
        super().__init__(settings, spaces, policy, like)
        self._seed, self._memory_size = factory.seed, policy.spec.memory_size
        self.network = factory.build(critic_spec(settings, spaces, self._memory_size))
        self.optimizer = self.network.adam()

    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        vectors, pixels = self.normalizer.read(observations)
        if self._memory_size:
            vectors = namespace(vectors).hstack([vectors, states[:, : self._memory_size]])
        return Inputs(vectors, pixels).converted(self.network.array)

    def values(self, inputs: Inputs) -> Array:
        return self.network.forward(inputs)[:, 0]

    def start_fit(
        self, inputs: Inputs, targets: np.ndarray, update: int, context: UpdateContext
    ) -> Callable[[], None]:
        network, settings = self.network, self.settings
        problem = network, self.optimizer, inputs, targets
        fit: AdamFit | LBFGSFit
        if settings.critic == "lbfgs":
            fit = LBFGSFit(*problem, settings.critic_iterations, settings.critic_l2)
        else:
            final_fraction = settings.final_learning_rate_fraction
            rate = linear_schedule(settings.learning_rate, final_fraction, context.progress)
            rng = rng_for(self._seed, Purpose.MINIBATCHES, update)
            fit = AdamFit(*problem, settings.critic_epochs, settings.critic_minibatch, rate, rng)
        if network.concurrency == "process":
            wait = context.submit(fit)
        elif network.concurrency == "thread" and isinstance(fit, AdamFit):
            wait = in_a_thread(fit)
        else:
            wait = fit

        def finish() -> None:
            weights, optimizer_state = wait()
            network.load_state_dict(weights)
            self.optimizer.load_state_dict(optimizer_state)

        return finish

    def stateful_modules(self) -> dict[str, Stateful]:
        return super().stateful_modules() | {
            "critic": self.network,
            "critic_optimizer": self.optimizer,
        }


@dataclass(frozen=True)
class _Fit:
    """A job that holds all that it reads, so that it can run in another process.

    Calling it returns the new state dicts of the network and of the optimiser.
    """

    network: Network
    optimizer: Optimizer
    inputs: Inputs
    targets: np.ndarray


@dataclass(frozen=True)
class AdamFit(_Fit):
    """Minimises mean((V(s) - target)^2) by Adam, on minibatches."""

    epochs: int
    minibatch: int
    learning_rate: float
    rng: np.random.Generator

    def __call__(self) -> tuple[StateDict, StateDict]:
        columns = [self.network.array(self.targets[:, None])]
        passes = minibatches(self.inputs, columns, self.epochs, self.minibatch, self.rng)
        for inputs, targets in passes:
            linear = self.network.linearize(inputs)
            errors = linear.outputs - targets
            self.optimizer.step(linear.vjp(errors * (2 / len(errors))), self.learning_rate)
        return self.network.state_dict(), self.optimizer.state_dict()


@dataclass(frozen=True)
class LBFGSFit(_Fit):
    """Minimises mean((V(s) - target)^2) + l2 |weights|^2 by L-BFGS, on the whole batch."""

    iterations: int
    l2: float

    def __call__(self) -> tuple[StateDict, StateDict]:
        from scipy.optimize import minimize  # slow to import, and seldom needed

        start, options = on_host(self.network.get_weights()), {"maxiter": self.iterations}
        with one_thread(), np.errstate(all="ignore"):  # SciPy has just loaded a BLAS of its own
            found = minimize(self._loss, start, jac=True, method="L-BFGS-B", options=options)
        best = found.x if np.isfinite(found.x).all() else start
        self.network.set_weights(self.network.array(best))
        return self.network.state_dict(), self.optimizer.state_dict()

    def _loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient."""
        self.network.set_weights(self.network.array(weights))
        linear = self.network.linearize(self.inputs)
        errors = on_host(linear.outputs) - on_host(self.targets)[:, None]
        gradient = on_host(linear.vjp(self.network.array(errors * (2 / len(errors)))))
        loss = np.mean(errors**2) + self.l2 * (weights @ weights)
        return float(loss), gradient + 2 * self.l2 * weights


class LinearCritic(Critic):
    """A ridge regression on the features [s, s^2, t, t^2, 1], where t is the episode's time."""

    def __init__(
        self, settings: OnPolicyAlgorithm, spaces: Spaces, policy: Policy, like: Critic | None
    ) -> None:
        super().__init__(settings, spaces, policy, like)
        codec = spaces.observations
        if codec.numbers > MAX_LINEAR_INPUTS or codec.has_images:
            raise InputError(
                f"A linear critic takes no images, and at most {MAX_LINEAR_INPUTS:,} numbers. "
                "Pass --critic adam."
            )
        self.weights = np.zeros(2 * codec.numbers + 3)

    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        seen = self.normalizer.read(observations)[0].astype(np.float64)
        return Inputs(np.hstack([seen, seen**2, (times[:, None] / TIME_UNIT) ** [1, 2, 0]]))

    def values(self, inputs: Inputs) -> np.ndarray:
        return inputs.vectors @ self.weights

    def start_fit(
        self, inputs: Inputs, targets: np.ndarray, update: int, context: UpdateContext
    ) -> Callable[[], None]:
        def fit() -> None:
            features = inputs.vectors
            gram = features.T @ features + RIDGE * np.eye(len(self.weights))
            self.weights = np.linalg.lstsq(gram, features.T @ targets)[0]

        return fit

    def stateful_modules(self) -> dict[str, Stateful]:
        return super().stateful_modules() | {"linear_critic": self}

    def state_dict(self) -> StateDict:
        return {"weights": self.weights.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self.weights = state["weights"].copy()


def make_critic(
    settings: OnPolicyAlgorithm,
    spaces: Spaces,
    policy: Policy,
    factory: NetworkFactory,
    like: Critic | None = None,
) -> Critic:
    """Return the critic that the setting `critic` names."""
    if settings.critic == "linear":
        return LinearCritic(settings, spaces, policy, like)
    return NetworkCritic(settings, spaces, policy, factory, like)


def critic_spec(settings: OnPolicyAlgorithm, spaces: Spaces, memory_size: int = 0) -> NetworkSpec:
    """Return the spec of the value network, which also reads `memory_size` recurrent units."""
    is_normalized = bool(settings.critic_layer_norm)
    return NetworkSpec(
        spaces.observations,
        settings.hidden if settings.critic_hidden is None else settings.critic_hidden,
        np.zeros(1),
        Purpose.CRITIC_WEIGHTS,
        last_gain=NORMALIZED_GAIN if is_normalized else 1.0,
        extra_inputs=memory_size,
        cnn=settings.cnn,
        activation=settings.critic_activation or ("relu" if is_normalized else settings.activation),
        layer_norm=is_normalized,
        skips=bool(settings.skip_connections),
    )

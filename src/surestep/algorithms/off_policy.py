"""One gradient step under ReF-ER, for any learner that can assess stored steps."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from surestep.algorithms.learner import BaseLearner, Stateful
from surestep.algorithms.replay_records import Gauges, RewardUnit
from surestep.errors import log
from surestep.maths.arrays import Array, namespace, on_host, to_numpy
from surestep.maths.distributions import MASKED
from surestep.maths.drift import Drift, drift_of
from surestep.maths.refer import ReFER
from surestep.nets.inputs import Inputs
from surestep.nets.kernels import standardized
from surestep.nets.network import ReplayNetwork
from surestep.nets.normalizer import Normalizer
from surestep.nets.workshop import Design, Workshop
from surestep.replay.memory import Backup, ReplayMemory, Steps
from surestep.seeds import Purpose
from surestep.settings.replay import Replay
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec, View

Networks = dict[str, ReplayNetwork]
Gradients = dict[str, Array]  # by the network's name


class Assessment(NamedTuple):
    """Stored steps as the networks now see them."""

    values: Array
    advantages: Array
    drift: Drift
    gradients: Callable[[Array], Gradients]  # of the loss, given the steps' targets


class OffPolicyLearner(BaseLearner):
    settings: Replay
    _has_warned = False

    def __init__(self, settings: Replay, spaces: Spaces, workshop: Workshop) -> None:
        assert settings.replay_size is not None
        assert settings.ratio_clip is not None
        self.settings, workshop.compiles = settings, True
        workshop.matches_modules = bool(
            spaces.observations.has_pictures or workshop.network or settings.memory != "none"
        )
        super().__init__(settings, spaces, workshop, self.policy_design)
        self.networks: Networks = {"policy": cast(ReplayNetwork, self.policy.network)}
        if self.policy.network.is_portable:
            self.policy.standardize = standardized
        self.array = self.policy.network.array
        if settings.critic_only:
            self.normalizers.append(Normalizer(View(spaces.observations), settings))
        self.set_up(spaces, workshop)
        if workshop.made:
            self.policy.try_derivatives(second=False)
        self.optimizers = {name: network.adam() for name, network in self.networks.items()}
        sizes = settings.batch_size, settings.replay_size
        self.rules = ReFER(
            *sizes, settings.ratio_clip, settings.far_tolerance, settings.anneal_rate
        )
        self.gauges, self.reward_unit = Gauges(self.rules), RewardUnit(settings.normalize_rewards)

    @abstractmethod
    def policy_design(self, design: Design, actions: ActionCodec) -> Design:
        """With any further outputs. It ignores the observation, until its statistics are set."""

    @abstractmethod
    def set_up(self, spaces: Spaces, workshop: Workshop) -> None:
        """Add any critic to `networks`."""

    @abstractmethod
    def assess(self, steps: Steps) -> Assessment: ...

    @abstractmethod
    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """In units of reward. Each row starts from its own state."""

    def gradient_step(self, memory: ReplayMemory, rows: np.ndarray, targets: Array) -> Drift:
        """Returns how far the policy was from those steps."""
        assessment = self.assess(memory.read(rows))
        gradients = assessment.gradients(targets)
        if math.isfinite(sum(float(each.dot(each)) for each in gradients.values())):
            for name, gradient in gradients.items():
                self.optimizers[name].step(gradient, *self.rate_and_decay(name))
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Gradient step {self.rules.steps + 1:,} overflowed. Such steps are skipped, so "
                "learning may stall. Check learning_rate, and the scale of the rewards."
            )
        self.remember(memory, rows, assessment)
        self.rules.update(memory.far_fraction)
        return assessment.drift

    def remember(self, memory: ReplayMemory, rows: np.ndarray, assessment: Assessment) -> None:
        estimates = assessment.values, assessment.advantages, assessment.drift.ratios
        memory.refresh(rows, *map(to_numpy, (*estimates, assessment.drift.near)))

    def targets(self, memory: ReplayMemory, minibatches: np.ndarray) -> Iterator[Array]:
        """Each minibatch's are asked for once the step before it has been taken."""
        rule = self.backup
        return (self.array(memory.targets(rows, rule)) for rows in minibatches)

    @property
    def backup(self) -> Backup:
        settings = self.settings
        trace = 0.0 if settings.returns == "one_step" else settings.trace_lambda
        return Backup(1 / self.reward_unit.unit, settings.gamma, trace, settings.returns != "gae")

    def rate_and_decay(self, network: str) -> tuple[float, float]:
        return self.settings.learning_rate * self.rules.annealing, self.settings.weight_decay

    def near_only(self, terms: Array, drift: Drift) -> Array:
        """Rule 1, for terms of a gradient. The mean is still over the whole minibatch."""
        return namespace(terms).where(drift.near, terms, 0) * (1 / len(terms))

    def with_penalty(self, gradient: Array, drift: Drift) -> Array:
        """Rule 2, for a gradient in the policy's parameters."""
        beta = self.rules.beta
        return beta * gradient + (1 - beta) / len(gradient) * drift.kl_gradient

    def drift(self, parameters: Array, steps: Steps) -> Drift:
        stored = self.array(steps.behaviour), self.array(steps.actions)
        is_reverse = self.settings.kl_direction == "reverse"
        return drift_of(self.policy.family, parameters, *stored, self.rules, is_reverse)

    def policy_inputs(self, steps: Steps) -> Inputs:
        blocked = steps.behaviour <= MASKED if self.policy.actions.options else None
        return self.policy.inputs_of(steps.observations, steps.states, steps.first_rows, blocked)

    def critic_inputs(self, observations: np.ndarray) -> Inputs:
        return Inputs(*self.normalizers[-1].read(observations, self.policy.standardize)).converted(
            self.array
        )

    def add_critic(
        self, workshop: Workshop, seen: ObservationCodec, outputs: np.ndarray, **options: Any
    ) -> None:
        settings = self.settings
        shape = seen, settings.hidden, outputs, Purpose.CRITIC_WEIGHTS, settings.output_gain
        design = Design(*shape, cnn=settings.cnn, activation=settings.activation, **options)
        self.networks["critic"] = cast(ReplayNetwork, workshop.build(design))

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        states = states[:, : self.policy.design.state_size]
        values = self.state_values(self.networks, observations, states)
        return on_host(values) * self.reward_unit.unit

    def parts(self) -> dict[str, Stateful]:
        parts = {**super().parts(), **self.networks, "gauges": self.gauges}
        parts |= {f"{name}_optimizer": each for name, each in self.optimizers.items()}
        if self.settings.critic_only:
            parts["critic_normalizer"] = self.normalizers[-1]
        return {**parts, "reward_scale": self.reward_unit}

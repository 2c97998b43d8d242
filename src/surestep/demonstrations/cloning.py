"""Behaviour cloning: fitting an agent's own policy network to a teacher's actions.

Discrete actions are fitted by the cross-entropy, to labels that leave the other options a little
probability. Continuous ones are fitted by the squared error of the most likely action. Their std is

    sqrt(error^2 + noise^2)

The error is measured on steps that were held out. The noise is the std of the teacher's actions,
within LEAST_NOISE and MOST_NOISE. A narrower policy could not learn more, and a wider one would
lose what it has been taught.
"""

import math
from dataclasses import replace

import numpy as np

from surestep.agent import Agent
from surestep.data.batch import Batch, Ending
from surestep.demonstrations.examples import Examples
from surestep.maths.arrays import on_host
from surestep.maths.distributions import MASKED, Beta, Gaussian, log_softmax
from surestep.nets.network import Inputs, minibatches
from surestep.util.seeds import Purpose, rng_for

LEAST_NOISE, MOST_NOISE = 0.02, 0.1  # in half-ranges
SMOOTHING = 0.08  # the probability that is spread over all allowed options
CLOSE_SHARE = 0.05  # of wrong options, up to which a clone needs no further labels
HELD_OUT = 10  # one step in so many
LEARNING_RATE, MINIBATCH = 3e-3, 128
# Of Adam, in each of a fit's two parts. A close fit is also the one that best recovers from noise.
EPOCHS, LEAST_STEPS, MOST_STEPS = 400, 1500, 30_000
COSTLY = 10  # a CNN or a recurrent network takes so many times fewer
STD_WEIGHT = 0.1  # of the log-stds' squared error, where the network computes them
AT_ONCE = 4096  # steps in one forward pass, which bounds its memory
# The statistics of the observations count as this many steps, since moving them moves the policy.
SETTLED_STEPS = 1e6


class Clone:
    """Fits an agent's policy. Errors and stds are for each continuous dimension, in half-ranges.

    With `keeps_std`, the std is the setting `initial_std`, whatever the error is.
    """

    def __init__(self, agent: Agent, keeps_std: bool) -> None:
        self._keeps_std = keeps_std or agent.algorithm.std == "fixed"
        self._agent, self._policy = agent, agent.learner.policy
        self._codec, self._fits, self._seen = self._policy.actions, 0, 0
        self._discrete = self._codec.distribution.action_size - self._codec.continuous_size
        self._errors = self._spreads = self._stds = np.zeros(self._codec.continuous_size)
        self._wrong_share, self._caution = 0.0, 1.0

    def __str__(self) -> str:
        parts = [f"picks another option in {self._wrong_share:.1%} of them"] * bool(self._discrete)
        if self._errors.size:
            parts.append(f"is off by {50 * self._errors.mean():.2g}% of the actions' range")
        return f"On held-out steps, the clone {' and '.join(parts)}."

    def fit(self, examples: Examples) -> None:
        """Fit to most steps, choose the std by the error on the others, and then fit to all."""
        agent, rng = self._agent, rng_for(self._agent.seed, Purpose.CLONING, self._fits)
        batch = self._batch_of(examples)
        with agent.learning():
            for normalizer in agent.learner.normalizers:
                normalizer.update(batch.observations[self._seen :])
        self._fits, self._seen = self._fits + 1, len(batch)
        self._spreads = self._locations_of(self._codec.encode(examples.labels)).std(0)
        self._spreads = np.fmax(self._spreads, LEAST_NOISE)
        is_held = rng.permutation(len(batch)) % HELD_OUT == 1

        self._choose_stds()
        self._descend(examples, ~is_held, LEARNING_RATE, rng)
        self._errors, self._wrong_share = self._errors_on(examples, is_held | ~is_held.any())
        self._choose_stds()
        self._descend(examples, np.ones(len(batch), bool), LEARNING_RATE / 3, rng)

    def is_close_on(self, examples: Examples) -> bool:
        """Return whether the clone's error on new steps is within the noise that it has anyway."""
        return self._are_small(*self._errors_on(examples, np.ones(len(examples), bool)))

    @property
    def is_close(self) -> bool:
        """Whether the same holds on the steps that the last fit held out."""
        return self._are_small(self._errors, self._wrong_share)

    def _are_small(self, errors: np.ndarray, wrong_share: float) -> bool:
        return bool((errors <= self._noise / 2).all() and wrong_share <= CLOSE_SHARE)

    def halve_the_noise(self) -> None:
        """Explore less from the next fit on."""
        self._caution *= 2

    def hand_over(self, examples: Examples) -> None:
        """Give the learner the whole steps, as if the clone had taken them."""
        agent, batch = self._agent, self._batch_of(examples)
        batch = replace(batch, behaviour=self._parameters(batch).astype(np.float32))
        if not examples.is_whole.all() and examples.is_whole.any():
            batch = batch[examples.is_whole]
            endings = np.where(batch.endings == Ending.CUT, Ending.TRUNCATED, batch.endings)
            batch = replace(batch, endings=endings.astype(np.int8))
        with agent.learning():
            for normalizer in agent.learner.normalizers:
                normalizer.count_at_least(SETTLED_STEPS)
            if examples.is_whole.any():
                agent.learner.take_in_demonstrations(batch)

    @property
    def _noise(self) -> np.ndarray:
        return np.fmin(self._spreads, MOST_NOISE) / self._caution

    def _batch_of(self, examples: Examples) -> Batch:
        """Return the steps as the learner sees them, with the present policy's states."""
        return self._agent.as_the_learner_sees(examples.with_states_of(self._agent.actor()))

    def _parameters(self, batch: Batch) -> np.ndarray:
        """Return the parameters of the policy's distributions, [steps, parameter_size]."""
        inputs = self._policy.inputs(batch)
        parts = (inputs[first : first + AT_ONCE] for first in range(0, len(batch), AT_ONCE))
        outputs = np.concatenate([on_host(self._policy.network.forward(x)) for x in parts])
        return self._policy.split(outputs)[1]

    def _errors_on(self, examples: Examples, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the root mean squared errors, and the share of steps with a wrong option."""
        modes = self._codec.distribution.mode(self._parameters(self._batch_of(examples))[rows])
        targets = self._codec.encode(examples.labels[rows])
        is_wrong = (modes != targets)[:, : self._discrete].any(1)
        errors = self._locations_of(self._codec.within_bounds(modes)) - self._locations_of(targets)
        return np.sqrt((errors**2).mean(0)), float(is_wrong.mean())

    def _locations_of(self, samples: np.ndarray) -> np.ndarray:
        """Return the continuous part of samples as actions, in half-ranges."""
        own, style = samples[:, self._discrete :], self._codec.style
        return np.tanh(own) if style == "squashed" else 2 * own - 1 if style == "beta" else own

    def _choose_stds(self) -> None:
        """Choose the stds that the fit aims at. Those that are plain weights are set at once."""
        agent, network = self._agent, self._policy.network
        usual = agent.algorithm.initial_std or 1.0
        self._stds = np.hypot(self._errors, self._noise)
        if self._codec.style != "raw":  # whose unit is the space's own
            self._stds = np.fmin(self._stds, usual)
        if self._keeps_std:
            self._stds = np.full_like(self._stds, usual)
        state = network.state_dict()
        if self._stds.size and np.size(state.get("free", ())) == self._stds.size:
            with agent.learning():
                network.load_state_dict(state | {"free": np.log(self._stds, dtype=np.float32)})

    def _descend(
        self, examples: Examples, counts: np.ndarray, rate: float, rng: np.random.Generator
    ) -> None:
        """Take Adam steps on the steps that count, at a rate that falls to 0."""
        network, inputs = self._policy.network, self._policy.inputs(self._batch_of(examples))
        per_epoch = math.ceil(len(inputs) / MINIBATCH)
        total = min(max(EPOCHS * per_epoch, LEAST_STEPS), MOST_STEPS)
        total = total if self._policy.spec.is_mlp else max(total // COSTLY, LEAST_STEPS // 3)
        samples, chosen = self._codec.encode(examples.labels), self._codec.one_hot(examples.labels)
        columns = samples, chosen, counts[:, None] / MINIBATCH
        passes = minibatches(inputs, columns, math.ceil(total / per_epoch), MINIBATCH, rng)
        with self._agent.learning():
            optimizer = network.adam()
            for step, minibatch in zip(range(total), passes, strict=False):
                optimizer.step(self._gradient(*minibatch), rate * (1 - step / total))

    def _gradient(
        self, inputs: Inputs, samples: np.ndarray, chosen: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of a minibatch's loss in the network's weights.

        The teacher's actions are given as samples, and the discrete ones also as one-hot codes.
        """
        linear, options = self._policy.network.linearize(inputs), self._codec.options
        outputs = on_host(linear.outputs)
        slopes = np.zeros_like(outputs)
        parameters, own = self._policy.split(outputs)[1], self._policy.split(slopes)[1]
        if options:
            own[:, :options] = self._discrete_slopes(parameters[:, :options], chosen)
        if self._stds.size:
            own[:, options:] = self._continuous_slopes(parameters[:, options:], samples)
        return linear.vjp(self._policy.network.array(slopes * weights))

    def _discrete_slopes(self, logits: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return the cross-entropy's gradient in the logits: probabilities less their targets."""
        slopes = np.zeros_like(logits)
        for columns in self._codec.option_columns:
            allowed = logits[:, columns] > MASKED
            label = chosen[:, columns] & allowed
            spread = SMOOTHING / self._caution
            targets = (1 - spread) * label + spread * allowed / allowed.sum(1, keepdims=True)
            errors = np.exp(log_softmax(logits[:, columns])) - targets
            slopes[:, columns] = errors * label.any(1, keepdims=True)  # unless it was forbidden
        return slopes

    def _continuous_slopes(self, parameters: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return the loss's gradient in the continuous distribution's parameters."""
        codec = self._codec
        if not isinstance(codec.continuous, Gaussian | Beta):  # a user's own, of unknown form
            pair = map(self._policy.network.array, (parameters, samples[:, self._discrete :]))
            return -on_host(codec.continuous.score(*pair))
        modes = np.hstack([samples[:, : self._discrete], codec.continuous.mode(parameters)])
        locations, targets = self._locations_of(modes), self._locations_of(samples)
        errors = (locations - targets) / self._spreads**2
        first, second = parameters[:, : self._stds.size], parameters[:, self._stds.size :]
        if codec.style == "beta":  # the mode is tanh((first - second) / 2)
            errors *= (1 - locations**2) / 2
            total = np.logaddexp(first, second)  # log(a + b - 2), and std^2 is near 1 / (a + b + 1)
            excess = STD_WEIGHT * (total - np.log(np.fmax(self._stds**-2 - 3, 0.2)))
            return np.c_[errors + excess / 2, excess / 2 - errors]
        if codec.style == "squashed":
            errors *= 1 - locations**2 + 0.05  # the constant frees a mean that tanh has saturated
        else:  # past a bound that the teacher is at, the action is right
            errors *= (codec.within_bounds(modes) != samples)[:, self._discrete :]
        return np.hstack([errors, STD_WEIGHT * (second - np.log(self._stds))])

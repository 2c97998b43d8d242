"""The setting `reuse`: each step is learned from a second time, in one of the next few updates.

Environments that start together stay together, so a batch may show a single phase of a long
episode. An update on that alone undoes what the policy and the critic learned of the other phases.
With a sample of the last few batches beside it, an update sees them all. As in GeTRPO (Queeney et
al. 2022, arXiv 2206.13714), importance ratios correct for the older policies, and the KL limit
holds from the present policy.
"""

from dataclasses import fields

import numpy as np

from surestep.data.batch import Batch
from surestep.maths.arrays import on_host
from surestep.nets.network import Inputs
from surestep.nets.policy import Policy
from surestep.storage.archive import Archive

# A larger importance ratio counts as this one in the policy's objective, which bounds its noise.
LARGEST_RATIO = 1.5
_PREFIX = "reuse"


class Reuse:
    """Splits each batch in `span` parts, and gives them back one in each of the next updates."""

    def __init__(self, span: int) -> None:
        self._waiting: list[list[Batch]] = [[] for _ in range(span)]  # by the update that is due

    def joined(self, batch: Batch, update: int) -> Batch:
        """Return a new batch, followed by the earlier steps that are due in this update."""
        span = len(self._waiting)
        due, *later = self._waiting
        self._waiting = [*later, []]
        # The parts hold different environments, so they take turns at waiting longest.
        for part, rows in enumerate(np.array_split(np.arange(len(batch)), span)):
            if len(rows):
                self._waiting[(part + 2 * update) % span].append(batch[rows])
        return Batch.concatenate([batch, *due]) if due else batch

    def save_to(self, archive: Archive) -> None:
        for delay, parts in enumerate(self._waiting):
            if parts:
                steps = Batch.concatenate(parts)
                archive.add(
                    f"{_PREFIX}/{delay}", {x.name: getattr(steps, x.name) for x in fields(steps)}
                )

    def load_from(self, archive: Archive) -> None:
        for delay in range(len(self._waiting)):
            stored = archive.under(f"{_PREFIX}/{delay}")
            self._waiting[delay] = [Batch(**stored)] if stored else []


def importance_ratios(policy: Policy, inputs: Inputs, steps: Batch, new_steps: int) -> np.ndarray:
    """Return pi(a|s) / mu(a|s) [steps], with 1 for the first `new_steps`."""
    old = slice(new_steps, None)
    outputs = on_host(policy.network.forward(inputs[old]))
    actions, log_prob = on_host(steps.actions[old]), policy.distribution.log_prob
    log_ratios = log_prob(outputs, actions) - log_prob(on_host(steps.behaviour[old]), actions)
    return np.r_[np.ones(new_steps), np.exp(np.nan_to_num(log_ratios, nan=-np.inf).clip(-30, 30))]


def centred(advantages: np.ndarray, ratios: np.ndarray | None) -> np.ndarray:
    """Return advantages less their mean, and scaled so that no step weighs over `LARGEST_RATIO`."""
    if ratios is None:
        return advantages - advantages.mean()
    weights = ratios.clip(max=LARGEST_RATIO)
    return (advantages - np.average(advantages, weights=weights)) * (weights / ratios)

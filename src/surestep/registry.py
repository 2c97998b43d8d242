"""The built-in algorithms. One line here registers an algorithm.

A line gives the name that `--algo` takes, the settings class and the learner class. The name must
be the settings class's `name`. That class becomes a public name, such as `surestep.TRPO`. The
classes are named and not imported, so that a run loads only its own algorithm.

Both classes may stand in the algorithm's own file. `--help` then lists the algorithm's own flags
when `--algo` names the algorithm. Settings that stand in `settings/` are always listed, because
that package can be imported without NumPy.
"""

import importlib
from typing import Any

BUILT_IN = {
    "trpo": ("settings.on_policy.TRPO", "algorithms.on_policy.trpo.TRPOLearner"),
    "npg": ("settings.on_policy.NPG", "algorithms.on_policy.npg.NPGLearner"),
    "ppo": ("settings.on_policy.PPO", "algorithms.on_policy.ppo.PPOLearner"),
    "soft-trpo": ("settings.soft.SoftTRPO", "algorithms.off_policy.soft.learner.SoftLearner"),
    "sac": ("settings.soft.SAC", "algorithms.off_policy.soft.learner.SoftLearner"),
    "vracer": ("settings.off_policy.VRACER", "algorithms.off_policy.vracer.VRACERLearner"),
    "racer": ("settings.off_policy.RACER", "algorithms.off_policy.vracer.VRACERLearner"),
    "ddpg": ("settings.off_policy.DDPG", "algorithms.off_policy.ddpg.DDPGLearner"),
    "naf": ("settings.off_policy.NAF", "algorithms.off_policy.naf.NAFLearner"),
    "dqn": ("settings.off_policy.DQN", "algorithms.off_policy.dqn.DQNLearner"),
    "acer": ("settings.off_policy.ACER", "algorithms.off_policy.acer.ACERLearner"),
    "cma": ("settings.evolution.CMA", "algorithms.cma.CMALearner"),
}


def load(path: str) -> Any:
    """Import and return an object by its dotted path within the package."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"surestep.{module}"), name)

"""Trust-region reinforcement learning for your own simulator.

    import surestep as ss

    agent = ss.train("CartPole-v1", steps=50_000)
    print(ss.evaluate(agent).mean)
    action = agent.predict([0.0, 0.1, 0.0, -0.1])

`help(ss.train)` describes a run, `help(ss.Agent)` what it returns, and `help(ss.TRPO)` the
hyperparameters of the default algorithm. For a slow simulator, see `help(ss.SoftTRPO)`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from surestep import registry
from surestep.util.task_ids import register_with_gymnasium

__version__ = "0.2.0"
register_with_gymnasium()

if TYPE_CHECKING:
    from surestep.agent import Agent as Agent
    from surestep.algorithms.custom import Learner as Learner
    from surestep.algorithms.custom import TargetNetwork as TargetNetwork
    from surestep.checking import check as check
    from surestep.data.batch import Batch as Batch
    from surestep.data.replay_buffer import ReplayBuffer as ReplayBuffer
    from surestep.data.trajectory import Trajectory as Trajectory
    from surestep.envs.factory import make_env as make_env
    from surestep.errors import EnvError as EnvError
    from surestep.errors import InputError as InputError
    from surestep.errors import Interrupted as Interrupted
    from surestep.errors import StorageError as StorageError
    from surestep.errors import SurestepError as SurestepError
    from surestep.evaluation import Evaluation as Evaluation
    from surestep.evaluation import evaluate as evaluate
    from surestep.exporting import export as export
    from surestep.reporting.report import diagnose as diagnose
    from surestep.reporting.report import report as report
    from surestep.resuming import resume as resume
    from surestep.serving.serve import serve as serve
    from surestep.settings.algorithms import Algorithm as Algorithm
    from surestep.settings.evolution import CMA as CMA
    from surestep.settings.off_policy import ACER as ACER
    from surestep.settings.off_policy import DDPG as DDPG
    from surestep.settings.off_policy import DQN as DQN
    from surestep.settings.off_policy import NAF as NAF
    from surestep.settings.off_policy import RACER as RACER
    from surestep.settings.off_policy import VRACER as VRACER
    from surestep.settings.on_policy import NPG as NPG
    from surestep.settings.on_policy import PPO as PPO
    from surestep.settings.on_policy import TRPO as TRPO
    from surestep.settings.soft import SAC as SAC
    from surestep.settings.soft import SoftTRPO as SoftTRPO
    from surestep.training.train import train as train
    from surestep.tuning.sweep import sweep as sweep

# Public names load on first use, so that `--help` and worker processes import only what they need.
_PUBLIC = {
    path.rpartition(".")[2]: path
    for path in (
        *(settings for settings, _ in registry.BUILT_IN.values()),
        "agent.Agent",
        "algorithms.custom.Learner",
        "algorithms.custom.TargetNetwork",
        "checking.check",
        "data.batch.Batch",
        "data.replay_buffer.ReplayBuffer",
        "data.trajectory.Trajectory",
        "envs.factory.make_env",
        "errors.EnvError",
        "errors.InputError",
        "errors.Interrupted",
        "errors.StorageError",
        "errors.SurestepError",
        "evaluation.Evaluation",
        "evaluation.evaluate",
        "exporting.export",
        "reporting.report.diagnose",
        "reporting.report.report",
        "resuming.resume",
        "serving.serve.serve",
        "settings.algorithms.Algorithm",
        "training.train.train",
        "tuning.sweep.sweep",
    )
}
if not TYPE_CHECKING:  # a type checker cannot read this list, and takes the imports above
    __all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name == "maths":
        return importlib.import_module("surestep.maths")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'surestep' has no attribute {name!r}")
    return registry.load(_PUBLIC[name])


def __dir__() -> list[str]:
    return [*_PUBLIC, "__version__"]
